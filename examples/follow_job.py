"""Prints each change of one job until it is deleted, with Kubernetes' own client.

pip install -r examples/requirements.txt
KUBECONFIG=kubeconfig python3 examples/follow_job.py web
"""

import sys
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any

from kubernetes import client, config, watch
from urllib3.exceptions import HTTPError

Job = dict[str, Any]
PASSING = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


def changes(namespace: str, name: str) -> Iterator[Job]:
    """Yields the job as it is, and then after each change, until it is gone."""
    jobs: Callable[..., Any] = client.CustomObjectsApi().list_namespaced_custom_object
    where = ("drover.dev", "v1", namespace, "jobs")
    # Bookmarks come every 1.5 s, so a longer silence is a dead connection.
    options = {"field_selector": f"metadata.name={name}", "_request_timeout": (5, 5)}
    version: str | None = None
    while True:
        try:
            if version is None:
                listed = jobs(*where, **options)
                if not listed["items"]:
                    return
                version = listed["metadata"]["resourceVersion"]
                yield listed["items"][0]
            for event in watch.Watch().stream(
                jobs,
                *where,
                resource_version=version,
                allow_watch_bookmarks=True,
                timeout_seconds=300,
                **options,
            ):
                version = event["raw_object"]["metadata"]["resourceVersion"]
                if event["type"] == "DELETED":
                    return
                if event["type"] != "BOOKMARK":
                    yield event["raw_object"]
        except client.ApiException as error:
            if error.status == HTTPStatus.GONE:
                version = None
            elif error.status not in PASSING:
                raise
            time.sleep(1)
        except HTTPError as error:
            print(f"trying again: {error}", file=sys.stderr)
            time.sleep(1)


def main(name: str) -> None:
    config.load_kube_config()
    _, current = config.list_kube_config_contexts()
    for job in changes(current["context"].get("namespace", "default"), name):
        status = job.get("status", {})
        healthy, desired = (
            sum(group.get(count, 0) for group in status.get("groups", []))
            for count in ("healthy", "desired")
        )
        print(name, status.get("phase", "Pending"), f"{healthy}/{desired}", flush=True)
    print(name, "deleted")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: follow_job.py JOB")
    main(sys.argv[1])
