"""A job for `test_cluster_job.py`: what needs several nodes, and cannot be asked for by a command.

It takes a folder of JPEGs, and prints what happened as JSON.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from vistaray import InputError
from vistaray.models.encoders.photo import download_backbone
from vistaray.pipelines.features import gpu_decoding
from vistaray.pipelines.runtime.cluster import Cluster

folder, found = Path(sys.argv[1]), {}
with Cluster(str(folder)) as cluster:
    capacity = cluster.start()
    try:  # a path that leads to the folder in this process alone
        Cluster(f"/proc/self/fd/{os.open(folder, os.O_RDONLY)}").start()
    except InputError as error:
        found["refusal"] = str(error)

    gpu_decoding.FEWEST_PHOTOS = 1
    backbone = download_backbone("test_resnet", 96, pretrained=False)
    photos = [*map(str, folder.glob("*.jpg"))][:8]
    for name, cpus in {"few_cpus": 1e-9, "many_cpus": 1e9}.items():
        cluster.capacity = replace(capacity, cpus=cpus)
        found[name] = gpu_decoding.gpus_win(cluster, photos, backbone, False)
print(json.dumps(found))
