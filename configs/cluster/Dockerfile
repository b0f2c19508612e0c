# The image for kuberay.yaml. From the repository's root:
#   docker build -f configs/cluster/Dockerfile -t registry.example.com/raybuffer:0.1.0 .
FROM rayproject/ray:2.61.0-py311-gpu
WORKDIR /home/ray/raybuffer
COPY --chown=ray pyproject.toml README.md ./
COPY --chown=ray raybuffer raybuffer
COPY --chown=ray configs configs
COPY --chown=ray scripts scripts
RUN pip install --no-cache-dir ".[examples,metrics]"
