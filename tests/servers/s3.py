"""A private S3-compatible server: SeaweedFS."""

import json
import signal
from uuid import uuid4

import botocore.config
import botocore.exceptions
import botocore.session

from tests.servers.process import Server, free_port, program

_BUCKET = "benchfleet"


class S3(Server):
    def __init__(self, folder):
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.{kind}": free_port() for part in parts for kind in ("port", "port.grpc")}
        key, secret, endpoint = "tester", uuid4().hex, f"http://127.0.0.1:{ports['s3.port']}"
        self.url = f"s3://{_BUCKET}/raw"
        self.env = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self._client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=endpoint,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, read_timeout=5),
        )
        identity = {
            "name": key,
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 100,
            "volume.minFreeSpace": "100MiB",
            "volume.preStopSeconds": 0,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
        }
        command = [program("weed"), "server", *(f"-{name}={value}" for name, value in options.items())]
        # Its own shutdown waits ten seconds and more, and what it has acknowledged survives a kill.
        super().__init__(command, folder / "weed.log", self._takes_writes, signal.SIGKILL, cwd=folder, env={})

    def _takes_writes(self):
        try:
            if not self._client.list_buckets()["Buckets"]:
                self._client.create_bucket(Bucket=_BUCKET)
            self._client.put_object(Bucket=_BUCKET, Key="ready", Body=b"ready")
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return False
        return True
