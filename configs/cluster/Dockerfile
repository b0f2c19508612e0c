# The image for kuberay.yaml. From the repository's root:
#   docker build -f configs/cluster/Dockerfile -t registry.example.com/raybuffer:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu

# torch brings its own CUDA, so its version, not the base image, decides which driver a node needs:
#   --build-arg TORCH_VERSION=2.13.0    CUDA 13.0, NVIDIA driver 580 or later
#   --build-arg TORCH_VERSION=2.10.0    CUDA 12.8, NVIDIA driver 525 or later
# For another build, give its full version, as in 2.11.0+cu126, and an index that has it.
ARG TORCH_VERSION=2.13.0
ARG PIP_EXTRA_INDEX_URL

WORKDIR /home/ray/raybuffer
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray raybuffer raybuffer
COPY --chown=ray configs configs
COPY --chown=ray scripts scripts
RUN pip install --no-cache-dir "torch==$TORCH_VERSION" ".[examples,metrics]" \
    && python -c 'import torch; print("torch", torch.__version__, "for CUDA", torch.version.cuda)'
