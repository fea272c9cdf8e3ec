"""Kill a real conversion late, and see how much of its work the same command keeps.

    scripts/offline python -m tests.long.kill_resume [--executor ray]

The Granite MoE (2.7 GB, from the Hugging Face cache) goes to rank files in a MinIO bucket. The driver gets SIGKILL when
the store has taken 2 GB. The rerun's files are compared with those of an undisturbed conversion.
"""

import argparse
import hashlib
import json
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.minio import s3_server
from tests.support.offline import go_offline
from tests.support.proxy import FaultProxy

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
KILL_AT = 2 * 10**9
MUST_KEEP = 10**9


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--executor", choices=["local", "ray"], default="local")
    executor = parser.parse_args().executor
    go_offline()
    from huggingface_hub import hf_hub_download

    source = Path(hf_hub_download(MODEL, "config.json")).parent
    convert = [sys.executable, "-m", "reshard", "convert", str(source)]
    flags = ["--to", "megatron-legacy", "--tp", "2", "--pp", "2", "--ep", "2", "--json"]
    with tempfile.TemporaryDirectory() as folder, s3_server(f"{folder}/minio") as server, FaultProxy(server) as proxy:
        bucket = server.new_bucket()
        sent = []
        command = [*convert, f"{bucket.url}/out", *flags, "--executor", executor]
        command += ["--dst-option", f"endpoint_url={proxy.options['endpoint_url']}"]

        def count(request):
            if sum(sent) < KILL_AT:
                sent.append(request.size)
                if sum(sent) >= KILL_AT:
                    driver.kill()

        proxy.after = count
        driver = subprocess.Popen(command)
        killed = driver.wait() == -signal.SIGKILL
        rerun = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        calm = Path(folder, "calm")
        subprocess.run([*convert, str(calm), *flags], check=True, stdout=subprocess.DEVNULL)
        expected = {str(path.relative_to(calm)): _sha(path.read_bytes()) for path in calm.rglob("*") if path.is_file()}
        result = {
            "executor": executor,
            "killed": killed,
            "sent_bytes": sum(sent),
            "resumed_bytes": rerun["resumed_bytes"],
            "write_bytes": rerun["write_bytes"],
            "same_bytes": expected == {name: _sha(bucket.read(f"out/{name}")) for name in bucket.names("out")},
            "open_uploads": len(bucket.open_uploads()),
        }
    print(json.dumps(result, indent=2))
    return not (killed and result["resumed_bytes"] > MUST_KEEP and result["same_bytes"] and not result["open_uploads"])


def _sha(data):
    return hashlib.sha256(data).hexdigest()


if __name__ == "__main__":
    sys.exit(main())
