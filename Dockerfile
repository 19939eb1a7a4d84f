FROM python:3.12-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends git openssh-client strace \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/benchfleet
COPY requirements.txt ./
RUN pip install --no-cache-dir -r requirements.txt
COPY . ./
RUN pip install --no-cache-dir --no-deps .

ENV AIRFLOW_HOME=/opt/airflow
ENTRYPOINT ["sh", "/opt/benchfleet/docker/entrypoint.sh"]
