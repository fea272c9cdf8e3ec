"""A trained MoE from bucket to bucket under `ray job submit`, through the forward check, and back bit for bit.

scripts/offline python -m benchmarks.granite_job
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import GRANITE_LAYOUT, granite
from tests.support import weights
from tests.support.minio import s3_server
from tests.support.ray_cluster import ray_cluster
from tests.support.servers import free_port


def main() -> None:
    port = free_port()
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as back, s3_server(data) as server:
        first, second = server.new_bucket(), server.new_bucket()
        source, endpoint = first.upload(granite(), "hf"), f"endpoint_url={server.endpoint}"

        def submit(*words: object) -> None:
            job = [
                sys.executable,
                "-m",
                "reshard",
                "convert",
                *map(str, words),
                "--src-option",
                endpoint,
                "--dst-option",
                endpoint,
            ]
            ray = [Path(sys.executable).with_name("ray"), "job", "submit", "--address", f"http://127.0.0.1:{port}"]
            subprocess.run([*ray, "--", *job], check=True)

        with ray_cluster(port) as cluster:
            cluster.add_node(num_cpus=2, memory=18 << 30, object_store_memory=200 << 20)  # room for 8 whole ranks
            submit(source, f"{second.url}/mcore", "--to", "megatron", *GRANITE_LAYOUT, "--verify", "forward")
            submit(f"{second.url}/mcore", f"{first.url}/back", "--to", "hf")
        weights.assert_same(first.download("back", back), granite())
        side_files = [path for path in granite().iterdir() if "safetensors" not in path.name and path.name[0] != "."]
        assert all(Path(back, path.name).read_bytes() == path.read_bytes() for path in side_files)
        print(f"Back bit for bit: {len(weights.load(back))} tensors and {len(side_files)} side files")


if __name__ == "__main__":
    main()
