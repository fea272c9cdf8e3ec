# From the root of a checkout:
#   docker build -f deploy/Dockerfile --target cpu -t example.com/reshard:cpu .
#   docker build -f deploy/Dockerfile --target gpu -t example.com/reshard:gpu .
FROM rayproject/ray:2.61.0-py312-cpu AS cpu
# The kernels are in C. pip succeeds without a compiler, so each image also checks that they were built.
RUN sudo apt-get update \
    && sudo apt-get install --yes --no-install-recommends gcc libc6-dev \
    && sudo rm -rf /var/lib/apt/lists/*
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE /tmp/reshard/
COPY --chown=ray reshard /tmp/reshard/reshard
COPY --chown=ray actors /tmp/reshard/actors
RUN pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt '/tmp/reshard[gcs,azure]' boto3 \
    && python -I -c 'import reshard.kernels._native'

# Ray's CUDA images have a compiler.
FROM rayproject/ray:2.61.0-py312-cu130 AS gpu
COPY --from=cpu --chown=ray /tmp/reshard /tmp/reshard
# transformers imports the image's scipy, so pip must keep that in step with numpy.
# Granite and the newest families need megatron-core 0.21, and that needs Python 3.12.
RUN pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt '/tmp/reshard[gcs,azure,verify]' boto3 scipy \
    && pip install --no-cache-dir --no-deps megatron-core==0.21.0 \
    && python -I -c 'import reshard.kernels._native' \
    && python -c "from reshard.forward.rank.device import rank_class; rank_class(None); import transformers.modeling_utils"
# Transformer Engine compiles against the torch above: without ninja, one file at a time.
RUN pip install --no-cache-dir ninja==1.13.2 wheel \
    && pip install --no-cache-dir --constraint /tmp/reshard/constraints.txt --no-build-isolation \
    'transformer-engine[pytorch]==2.21.0'
