"""The jobs that are done with a model that tfmem builds."""

import importlib
from pathlib import Path

from tfmem.job.channel import Channel
from tfmem.job.protocol import Job, Opened
from tfmem.job.source import HubModel, TorchModel
from tfmem.job.versions import untested_tensorflow
from tfmem.worker.backends import part_of
from tfmem.worker.models.diagnose import diagnose
from tfmem.worker.models.trials import serve_trials
from tfmem.worker.session import Session


def do(job: Job, folder: Path, channel: Channel) -> None:
    name = "tensorflow" if job.purpose == "open" else job.workload.backend
    tf = None if isinstance(job.source, TorchModel) else importlib.import_module("tensorflow")
    if tf and name != "tensorflow":
        tf.config.set_visible_devices([], "GPU")  # it only describes shapes here
    follows_lines = job.purpose == "diagnosis" and not isinstance(job.source, HubModel)
    session = Session(job, folder, part_of(name, "backend").Backend(follows_lines))
    channel.send(Opened(untested_tensorflow(tf.__version__) if tf else None))
    if job.purpose != "open":
        {"diagnosis": diagnose, "trials": serve_trials}[job.purpose](session, channel)
