"""PyTorch on the GPU, for models.py: a CUDA graph that holds the copies from and to the host."""

from collections.abc import Callable

import torch

from model_files import Floats, Model
from model_peers import Workload, time_batches, time_rows

SLACK = 300  # cuDNN may use TF32 by default, and is left free to

# A function of a batch of rows, and the state that it changes in place.
Network = tuple[Callable[[torch.Tensor], torch.Tensor], list[torch.Tensor]]


def with_weights(module: torch.nn.Module, arrays: list[Floats], device: str) -> torch.nn.Module:
    module.requires_grad_(False)
    for parameter, array in zip(module.parameters(), arrays, strict=True):
        parameter.copy_(torch.from_numpy(array))
    return module.to(device).eval()


def dense(model: Model, device: str) -> Network:
    modules = []
    for weights, _ in model.layers:
        modules += [torch.nn.Linear(weights.shape[1], weights.shape[0]), torch.nn.ReLU()]
    arrays = [array for layer in model.layers for array in layer]
    return with_weights(torch.nn.Sequential(*modules[:-1]), arrays, device), []


def lstm(model: Model, device: str) -> Network:
    depth, arrays = len(model.layers), [array for layer in model.layers for array in layer]
    layers = with_weights(torch.nn.LSTM(model.inputs, model.outputs, depth), arrays, device)
    state = torch.zeros(2, depth, 1, model.outputs, device=device)

    def step(x: torch.Tensor) -> torch.Tensor:
        y, after = layers(x[None], (state[0], state[1]))
        torch.stack(after, out=state)
        return y[0]

    return step, [state]


def lstm_cells(model: Model, device: str) -> Network:
    cells = [
        with_weights(torch.nn.LSTMCell(layer[0].shape[1], model.outputs), list(layer), device)
        for layer in model.layers
    ]
    state = torch.zeros(2 * len(cells), 1, model.outputs, device=device)

    def step(x: torch.Tensor) -> torch.Tensor:
        after = []
        for i, cell in enumerate(cells):
            x, memory = cell(x, (state[2 * i], state[2 * i + 1]))
            after += [x, memory]
        torch.stack(after, out=state)
        return x

    return step, [state]


def capture(
    model: Model, network: Network, rows: int
) -> tuple[Callable[[], object], Floats, Floats]:
    """Gives a call that makes the second array from the first. It keeps the network alive."""
    function, states = network
    x, y = (torch.zeros(rows, size).pin_memory() for size in (model.inputs, model.outputs))
    for _ in range(3):  # the libraries set themselves up, which a capture does not allow
        function(x.cuda())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y.copy_(function(x.to("cuda", non_blocking=True)), non_blocking=True)
    for state in states:
        state.zero_()
    stream = torch.cuda.current_stream()

    def call(_: Network = network) -> None:
        graph.replay()
        stream.synchronize()

    return call, x.numpy(), y.numpy()


def round_trip_us(load: Workload, seconds: float) -> float:
    times = []
    for make in (lstm_cells, lstm) if load.model.stepped_onnx else (dense,):
        median_us, got = time_rows(load, *capture(load.model, make(load.model, "cuda"), 1), seconds)
        load.check(f"PyTorch's {make.__name__}", got, SLACK)
        times.append(median_us)
    return min(times)


def rate(load: Workload, seconds: float) -> float:
    call, x, y = capture(load.model, dense(load.model, "cuda"), len(load.rows))
    x[...] = load.rows
    batch_seconds = time_batches(call, seconds)
    load.check("PyTorch", y, SLACK)
    return len(x) / batch_seconds
