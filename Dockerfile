ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /src
RUN python -m venv /opt/fr-agent && /opt/fr-agent/bin/pip install --no-cache-dir "/src[zipkin]"

FROM ${BASE}
COPY --from=build /opt/fr-agent /opt/fr-agent
RUN install -d -o 9477 -g 9477 -m 0750 /run/fr-agent /var/lib/fr-agent
# The NVIDIA runtime adds NVML for these two; other runtimes ignore them.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENV PATH=/opt/fr-agent/bin:$PATH FR_AGENT_STATE_DIR=/var/lib/fr-agent
USER 9477:9477
ENTRYPOINT ["fr-agent"]
CMD ["serve"]
