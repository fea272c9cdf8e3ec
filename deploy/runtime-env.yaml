# Runs a checkout on a cluster where reshard is not installed:
#   ray job submit --working-dir . --runtime-env deploy/runtime-env.yaml -- python -m reshard convert ...
excludes: [.git, tests, benchmarks, docs]
env_vars:
  PYTHONPATH: actors # where reshard_actors is. Ray starts the driver and every worker in the working directory
pip:
  - aiobotocore>=2.19
  - botocore>=1.36.3
  - click>=8.2
  - fsspec>=2025.3
  - huggingface_hub>=0.30
  - ml_dtypes>=0.5
  - numpy>=1.26
  - PyYAML>=6
  - regex>=2022.1.18
  - requests>=2.32.3
  - rich>=13
  - s3fs>=2025.3
  - urllib3>=1.26
  - zlib-ng>=0.5
