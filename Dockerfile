# docker build -t bellwire .                           for a CPU
# docker build -t bellwire --build-arg DEVICE=cuda .   for an NVIDIA GPU; run it with --gpus all
ARG DEVICE=cpu

# By default torch comes with CUDA.
FROM python:3.14-slim AS build-cuda
WORKDIR /src
COPY constraints.txt .
RUN python -m venv /opt/bellwire

FROM build-cuda AS build-cpu
RUN /opt/bellwire/bin/pip install --no-cache-dir --no-deps -c constraints.txt \
    --index-url https://download.pytorch.org/whl/cpu torch

# hadolint ignore=DL3006
FROM build-${DEVICE} AS build
WORKDIR /src
COPY pyproject.toml README.md ./
COPY client/python client/python
COPY server server
COPY storage storage
RUN /opt/bellwire/bin/pip install --no-cache-dir -c constraints.txt .

FROM python:3.14-slim
RUN useradd --uid 10001 bellwire && install -d -o bellwire /data
COPY --from=build /opt/bellwire /opt/bellwire
ENV PATH=/opt/bellwire/bin:$PATH
USER 10001
VOLUME /data
EXPOSE 50057
HEALTHCHECK --start-period=30s \
    CMD ["sh", "-c", "bellwire health --tls-ca /data/certificate.pem --tls-server-name bellwire || bellwire health"]
ENTRYPOINT ["bellwire"]
CMD ["serve", "--listen", "0.0.0.0:50057", "--data-dir", "/data"]
