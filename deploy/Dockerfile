# From the root of a checkout:
#   docker build -f deploy/Dockerfile --target cpu -t example.com/reshard:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t example.com/reshard:gpu .
FROM rayproject/ray:2.61.0-py311-cpu AS cpu
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /tmp/reshard/
COPY --chown=ray reshard /tmp/reshard/reshard
COPY --chown=ray actors /tmp/reshard/actors
RUN pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt '/tmp/reshard[gcs,azure]' boto3

FROM rayproject/ray:2.61.0-py311-cu130 AS gpu
COPY --from=cpu --chown=ray /tmp/reshard /tmp/reshard
# transformers imports the image's scipy, so pip must keep that in step with numpy.
# Granite and the newest families need megatron-core 0.21. It declares Python 3.12, and reshard runs its 3.11 build.
RUN pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt '/tmp/reshard[gcs,azure,verify]' boto3 scipy \
    && pip install --no-cache-dir --no-deps --only-binary :all: --ignore-requires-python megatron-core==0.21.0 \
    && python -c "from reshard.forward.rank.device import rank_class; rank_class(None); import transformers.modeling_utils"
# Transformer Engine compiles against the torch above: without ninja, one file at a time.
RUN pip install --no-cache-dir ninja==1.13.2 wheel \
    && pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt --no-build-isolation \
    'transformer-engine[pytorch]==2.21.0'
