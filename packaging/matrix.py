"""Print the release workflow's build matrix, one entry for each variant and system in the manifest, as JSON."""

import json

from project import MANIFEST

RUNNERS = {"linux-x86_64": "ubuntu-24.04", "linux-aarch64": "ubuntu-24.04-arm", "windows-amd64": "windows-2022"}


def entries() -> list[dict[str, str]]:
    return [
        {
            "variant": variant,
            "system": system,
            "runner": RUNNERS[system],
            "platform": entry["platform"],
            # conda-forge has no ROCm SDK fit for a release, so that comes with the container.
            "image": "manylinux_2_28"
            if entry["platform"] == "cuda"
            else f"pytorch/manylinux2_28-builder:rocm{entry['release_toolkit']}",
        }
        for variant, entry in MANIFEST.items()
        for system in entry["systems"]
    ]


if __name__ == "__main__":
    print(json.dumps({"include": entries()}))
