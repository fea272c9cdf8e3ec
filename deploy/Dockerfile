# From the root of a checkout:
#   docker build -f deploy/Dockerfile --target cpu -t example.com/reshard:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t example.com/reshard:gpu .
FROM rayproject/ray:2.61.0-py311-cpu AS cpu
COPY --chown=ray pyproject.toml README.md LICENSE /tmp/reshard/
COPY --chown=ray reshard /tmp/reshard/reshard
COPY --chown=ray actors /tmp/reshard/actors
RUN pip install --no-cache-dir '/tmp/reshard[gcs,azure]'

FROM rayproject/ray:2.61.0-py311-cu130 AS gpu
COPY --from=cpu --chown=ray /tmp/reshard /tmp/reshard
RUN pip install --no-cache-dir '/tmp/reshard[gcs,azure,verify]' \
    && pip install --no-cache-dir --no-build-isolation 'transformer-engine[pytorch]'
