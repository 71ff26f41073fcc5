# A worker or the HTTP API. Mount a project at /project, or copy one in and install what its tools import.
FROM python:3.12.12-slim-bookworm AS build
COPY . /source
RUN python -m venv /opt/chainwright && /opt/chainwright/bin/pip install --no-cache-dir /source

FROM python:3.12.12-slim-bookworm
COPY --from=build /opt/chainwright /opt/chainwright
RUN useradd --uid 1000 chainwright && install -d -o chainwright -g chainwright /project
# HOME suits any user id, since docker-compose.yml runs the worker as the owner of the project.
ENV PATH=/opt/chainwright/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
USER 1000:1000
WORKDIR /project
CMD ["chainwright", "worker"]
