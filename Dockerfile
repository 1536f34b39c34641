FROM python:3.11-slim AS build
# For a GPU, set TORCH_INDEX to one of PyTorch's CUDA package indexes.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /src
COPY constraints.txt .
RUN python -m venv /opt/segbridge \
    && /opt/segbridge/bin/pip install --no-cache-dir --no-deps --index-url "$TORCH_INDEX" --constraint constraints.txt torch
COPY . .
RUN /opt/segbridge/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.11-slim
COPY --from=build /opt/segbridge /opt/segbridge
# A new named volume inherits the owner of the directory at its mount point.
RUN useradd --uid 10001 --no-create-home segbridge \
    && install -d -o segbridge -m 700 /source /target /cards /work
ENV PATH=/opt/segbridge/bin:$PATH
# Commands write to the working directory by default, and libraries cache under HOME.
ENV HOME=/tmp
WORKDIR /work
USER 10001
ENTRYPOINT ["segbridge"]
CMD ["--help"]
