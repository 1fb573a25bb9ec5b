"""`/metrics`, for Prometheus."""

from collections.abc import Iterator

import psutil
from fastapi import APIRouter
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import PlainTextResponse, Response

from loadstone.generation.metrics import REGISTRY
from loadstone.hardware import detect_gpus
from loadstone.models.manager import ModelManager
from loadstone.models.usage import measure_usage
from loadstone.people import require_admin


class _Memory(Collector):
    def __init__(self, models: ModelManager) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        residents, gpus = self._models.residents, detect_gpus()
        used = GaugeMetricFamily(
            "loadstone_model_bytes", "What each loaded model takes.", labels=["model", "loader", "place"]
        )
        for model in residents:
            for place, size in measure_usage(model, gpus, residents).items():
                name = model.name.encode(errors="replace").decode()
                used.add_metric(
                    [name, model.load_plan.loader, f"gpu{place}" if isinstance(place, int) else place], size
                )
        yield used
        yield GaugeMetricFamily(
            "loadstone_loaded_models", "Models in memory.", sum(not one.asleep for one in residents)
        )
        yield GaugeMetricFamily("loadstone_server_bytes", "The web process's RAM.", psutil.Process().memory_info().rss)


def metrics_routes(models: ModelManager) -> APIRouter:
    router, memory = APIRouter(tags=["Server"]), CollectorRegistry()
    memory.register(_Memory(models))

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """Replies, tokens, waits and memory, in Prometheus's format. For administrators."""
        require_admin("read the metrics")
        return Response(generate_latest(REGISTRY) + generate_latest(memory), media_type=CONTENT_TYPE_LATEST)

    return router
