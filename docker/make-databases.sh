#!/bin/sh
# PostgreSQL's image runs this on its first start.
psql --username postgres --no-psqlrc --set ON_ERROR_STOP=1 <<'SQL'
\set airflow `cat "$SECRETS_FOLDER/airflow"`
\set warehouse `cat "$SECRETS_FOLDER/warehouse"`
\set analyst `cat "$SECRETS_FOLDER/analyst"`
CREATE ROLE airflow LOGIN PASSWORD :'airflow';
CREATE ROLE warehouse LOGIN PASSWORD :'warehouse';
CREATE ROLE analyst LOGIN PASSWORD :'analyst';
CREATE DATABASE airflow OWNER airflow;
CREATE DATABASE warehouse OWNER warehouse;
REVOKE ALL ON DATABASE airflow, warehouse FROM PUBLIC;
GRANT CONNECT ON DATABASE warehouse TO analyst;
\connect warehouse
ALTER DEFAULT PRIVILEGES FOR ROLE warehouse GRANT SELECT ON TABLES TO analyst;
SQL
