"""A job for `test_cluster_job.py`: a store that only this process can see, which no command can
name. It takes a folder, and prints what happened as JSON."""

import json
import os
import sys

from vistaray import InputError
from vistaray.pipelines.runtime.cluster import Cluster

found = {}
with Cluster(sys.argv[1]) as cluster:
    cluster.start()
    try:
        Cluster(f"/proc/self/fd/{os.open(sys.argv[1], os.O_RDONLY)}").start()
    except InputError as error:
        found["refusal"] = str(error)
print(json.dumps(found))
