"""Where a workload's model comes from. Each kind has one builder in worker/models."""

from typing import Any

from tfmem.structs import Struct, field


class _Source(Struct, frozen=True, tag=True):
    runs_users_code = False  # if so, a simulated run has the file shield
    cacheable = True  # whether its fields hold all that decides a result

    @property
    def needs_tf_keras(self) -> bool:
        return False


class HubModel(_Source, frozen=True):
    """An architecture of transformers', from its config.json."""

    config: dict[str, Any]
    needs_tf_keras = True


class TorchModel(_Source, frozen=True):
    """The same, as one of its PyTorch classes."""

    config: dict[str, Any]


class Preset(_Source, frozen=True):
    """A model of KerasHub's, from its own config.json, or one of transformers' or timm's."""

    config: dict[str, Any]
    location: str  # of its weights, as `from_preset` takes it


class Application(_Source, frozen=True):
    name: str  # in keras.applications


class SavedModel(_Source, frozen=True):
    path: str
    runs_users_code, cacheable = True, False  # a graph, though no Python


class KerasFile(_Source, frozen=True):
    """A .keras or .h5 file."""

    path: str
    saved: dict[str, Any]  # its config, which names nothing but Keras's own
    keras_version: str
    is_h5: bool = False

    @property
    def needs_tf_keras(self) -> bool:
        return self.keras_version.startswith(("1.", "2."))


class Factory(_Source, frozen=True):
    """A function of the user's that returns a Keras model."""

    module: str  # or a file
    function: str
    runs_users_code, cacheable = True, False


class Changes(Struct, frozen=True, kw_only=True):
    """What tfmem changes in a script, without editing it. Each is named as its flag is."""

    batch_size: int | None = None
    mixed_precision: bool = False
    xla: bool | None = None
    recompute: bool = False
    gradient_accumulation: int = 1
    lighter_optimizer: bool = False
    backend: str | None = None
    expandable_segments: bool = False

    @property
    def flags(self) -> list[str]:
        given = ((name, getattr(self, name)) for name in self.__struct_fields__)
        return [spell_flag(*each) for each in given if each[1] != getattr(Changes(), each[0])]


def spell_flag(name: str, value: object) -> str:
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no{name}"
    return f"--{name}={value}"


MOST_BATCH = 2**20
SIMULATED_TIMEOUT = 900.0  # seconds for a script; a real run takes as long as it takes
BATCH = "{batch}"  # in a script's arguments, stands for the batch size


class CodeCell(Struct, frozen=True):
    text: str
    tags: tuple[str, ...] = ()


class Script(_Source, frozen=True, kw_only=True):
    command: list[str]  # a path or a module, then its arguments
    is_module: bool = False
    steps: int | None = None
    stdout_to_stderr: bool = False
    policy_given: bool = True  # if not, a real device's is left to TensorFlow and the environment
    timeout: float | None = None  # on a simulated card, where loops get a share of it
    changes: Changes = Changes()
    kept_batches: tuple[str, ...] = ()  # the places at which a data set's `batch` is not varied
    lengths: dict[str, int] = field(default_factory=dict)  # of loops' data, from an earlier run
    cells: tuple[CodeCell, ...] = ()  # of a notebook
    runs_users_code, cacheable = True, False

    @property
    def takes_batch(self) -> bool:
        return any(BATCH in word for word in self.command[1:])

    @property
    def argv(self) -> list[str]:
        size = self.changes.batch_size
        arguments = (word.replace(BATCH, str(size)) if size else word for word in self.command[1:])
        return [self.command[0], *arguments]

    @property
    def is_notebook(self) -> bool:
        return not self.is_module and self.command[0].lower().endswith(".ipynb")


Source = HubModel | TorchModel | Preset | Application | KerasFile | SavedModel | Factory | Script
