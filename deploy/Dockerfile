# Not run: this file has never been built.
#
#   docker build -f deploy/Dockerfile -t gateway .
#   docker run -p 8000:8000 -v gateway:/data -e 'GATEWAY_SERVER__API_KEYS=["some-secret"]' gateway
#
# llama.cpp is compiled for the processor that builds the image.
FROM python:3.12-slim-bookworm AS build
ARG EXTRAS=llama-cpp
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
COPY . /source
RUN python -m venv /opt/gateway \
    && SKBUILD_CMAKE_DEFINE="CMAKE_PROJECT_llama.cpp_INCLUDE=/source/scripts/llama-only.cmake" \
    /opt/gateway/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM python:3.12-slim-bookworm
ARG EXTRAS=llama-cpp
# Triton, which torch uses on CUDA, compiles C as it runs.
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 $(case $EXTRAS in *torch*) echo gcc libc6-dev ;; esac) \
    && rm -r /var/lib/apt/lists/* \
    && useradd --create-home --home-dir /data gateway
COPY --from=build /opt/gateway /opt/gateway
USER gateway
ENV PATH=/opt/gateway/bin:$PATH GATEWAY_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["gateway", "serve"]
