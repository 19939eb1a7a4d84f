#!/bin/sh
# Writes each secret once, as a file in the folder that the services share.
set -eu
cd "$SECRETS_FOLDER"

keep() {
    [ -s "$1" ] || { printf %s "$2" > "$1.partial" && mv "$1.partial" "$1"; }
}

for name in postgres airflow warehouse analyst redis admin jwt logs; do
    keep $name "$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')"
done
keep fernet "$(head -c 32 /dev/urandom | base64 | tr +/ -_)"
keep join "$(cat redis).$(cat logs)"
keep passwords.json "{\"admin\": \"$(cat admin)\"}"
