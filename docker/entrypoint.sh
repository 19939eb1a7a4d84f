#!/bin/sh
# Turns the secrets into settings, then runs the command.
set -eu

secret() { cat "$SECRETS_FOLDER/$1"; }
refuse() { echo "$1" >&2; exit 2; }

if [ "${IS_HOST_WORKER:-}" ]; then
    [ "$BENCHFLEET_HOST" ] || refuse "Set BENCHFLEET_HOST to this host's name in fleet.yaml."
    if [ "${BENCHFLEET_CONTROL:-}" ]; then
        [ "${BENCHFLEET_JOIN_KEY:-}" ] ||
            refuse "Set BENCHFLEET_JOIN_KEY. On the control machine: docker compose exec control cat /secrets/join"
        [ "$BENCHFLEET_STORE" != /var/lib/benchfleet/raw ] ||
            refuse "Set BENCHFLEET_STORE to the control machine's: s3://…, or a folder that both have mounted."
    fi
else
    unset BENCHFLEET_HOST # It can be in a .env that this machine shares with its GPU worker.
    export AIRFLOW__DATABASE__SQL_ALCHEMY_CONN="postgresql+psycopg://airflow:$(secret airflow)@postgres/airflow"
    export AIRFLOW__CORE__FERNET_KEY="$(secret fernet)"
    export AIRFLOW__API_AUTH__JWT_SECRET="$(secret jwt)"
    export BENCHFLEET_WAREHOUSE="postgresql://warehouse:$(secret warehouse)@postgres/warehouse"
fi

key=${BENCHFLEET_JOIN_KEY:-$(secret join)}
unset BENCHFLEET_JOIN_KEY
export AIRFLOW__CELERY__BROKER_URL="redis://:${key%.*}@${BENCHFLEET_CONTROL:-redis}:6379/0"
export AIRFLOW__CELERY__RESULT_BACKEND="$AIRFLOW__CELERY__BROKER_URL"
export AIRFLOW__API__SECRET_KEY="${key#*.}"
exec "$@"
