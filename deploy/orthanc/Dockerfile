# The demo's PACS: Debian's Orthanc, which the tests also run.
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends orthanc orthanc-dicomweb \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o orthanc -m 700 /work
USER orthanc
