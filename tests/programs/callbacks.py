"""Every callback that Keras has, used as its documentation uses it."""

import http.server
import threading
from pathlib import Path

from common import BATCH, KERAS_3, QUIET, X, Y, fitted, program, small


def with_callbacks(keras, *callbacks, model=None, **options):
    checks = {"validation_data": (X, Y), "callbacks": list(callbacks)}
    return fitted(model or small(keras), X, Y, BATCH, **checks, **options)


@program()
def model_checkpoint_of_the_best(keras):
    with_callbacks(keras, keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True))
    return keras.models.load_model("best.keras").count_params()


@program()
def model_checkpoint_of_each_epoch(keras):
    saves = keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)
    with_callbacks(keras, saves, epochs=5)
    return sorted(path.name for path in Path().iterdir())


@program()
def model_checkpoint_by_steps(keras):
    model = small(keras)
    saves = keras.callbacks.ModelCheckpoint("a.weights.h5", save_weights_only=True, save_freq=200)
    history = with_callbacks(keras, saves, model=model)
    model.load_weights("a.weights.h5")
    return history


@program()
def backup_and_restore(keras):
    class Interrupting(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 3:
                raise InterruptedError

    model, backup = small(keras), keras.callbacks.BackupAndRestore("backup")
    try:
        with_callbacks(keras, backup, Interrupting(), model=model, epochs=7)
    except InterruptedError:
        return with_callbacks(keras, backup, model=model, epochs=7)
    return "not interrupted"


@program()
def early_stopping(keras):
    """Its loss falls at every epoch, and one that is never computed must not seem to stall."""
    stops = keras.callbacks.EarlyStopping("loss", patience=2, restore_best_weights=True)
    slow = small(keras, optimizer=keras.optimizers.SGD(1e-4))
    return with_callbacks(keras, stops, model=slow, epochs=6), stops.stopped_epoch, stops.patience


@program()
def csv_logger(keras):
    with_callbacks(keras, keras.callbacks.CSVLogger("log.csv"), epochs=5)
    return [line.split(",")[0] for line in Path("log.csv").read_text().splitlines()]


@program()
def learning_rate_scheduler(keras):
    halves = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
    return with_callbacks(keras, halves)


@program()
def reduce_lr_on_plateau(keras):
    return with_callbacks(keras, keras.callbacks.ReduceLROnPlateau(patience=1))


@program()
def terminate_on_nan_history_and_progbar(keras):
    stock = keras.callbacks
    return with_callbacks(keras, stock.TerminateOnNaN(), stock.History(), stock.ProgbarLogger())


@program()
def callback_list_of_its_own(keras):
    model = small(keras)
    listed = keras.callbacks.CallbackList([], add_history=True, model=model)
    return fitted(model, X, Y, BATCH, callbacks=listed)


@program()
def lambda_callback_that_predicts(keras):
    model, shapes = small(keras), []
    predicts = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: shapes.append(model.predict(X, BATCH, **QUIET).shape)
    )
    return with_callbacks(keras, predicts, model=model), shapes


@program()
def callback_that_stops_training(keras):
    class Stops(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 4:
                self.model.stop_training = True

    return with_callbacks(keras, Stops(), epochs=99)


@program()
def tensorboard(keras):
    logs = keras.callbacks.TensorBoard("logs", histogram_freq=1, update_freq=5, write_images=True)
    return with_callbacks(keras, logs), sorted(path.name for path in Path("logs").iterdir())


@program("tensorflow", "jax", "tf_keras")  # Keras has no profiler on PyTorch
def tensorboard_with_its_profiler(keras):
    return with_callbacks(keras, keras.callbacks.TensorBoard("logs", profile_batch=(2, 4)))


@program()
def remote_monitor(keras):
    class Collects(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    posts = []
    with http.server.HTTPServer(("127.0.0.1", 0), Collects) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        history = with_callbacks(keras, keras.callbacks.RemoteMonitor(root))
        server.shutdown()
    return history, len(posts)


@program(*KERAS_3)
def swap_ema_weights(keras):
    model = small(keras, optimizer=keras.optimizers.SGD(use_ema=True))
    return with_callbacks(keras, keras.callbacks.SwapEMAWeights(swap_on_epoch=True), model=model)
