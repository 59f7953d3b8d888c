"""Models that update their buffers or their inputs in place.

The source presents such a model as a pure function: the state is further inputs, and each update
is a further output. Here they are marked as such, and followed through a run of calls.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from metasched import Array, UsageError
from metasched.backends import Argument, ModelOptions

from ..source import Source

Values = Mapping[str, Array]
Example = dict[str, Array]

_CHECKED_CALLS = (2, 3, 5, 17)
_MUCH_LATER = 100_000


def with_initial_state(source: Source, options: ModelOptions) -> ModelOptions:
    """Sample inputs are those of the first call."""
    if options.samples is None:
        return options
    return dataclasses.replace(options, samples={**source.state, **options.samples})


def marked(source: Source, arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    return tuple(
        dataclasses.replace(a, is_state=a.name in source.state, updates=source.updates.get(a.name))
        for a in arguments
    )


def later_calls(
    source: Source, first: Sequence[Values], examples_for: Callable[[Values], Sequence[Example]]
) -> tuple[Example, ...]:
    """Examples of the calls that follow `first`, since some state matters only then."""
    if not source.updates:
        return ()
    run = enumerate(_run_of_calls(source, first), start=2)
    calls = [inputs for number, inputs in run if number in _CHECKED_CALLS]
    # No run is long enough for every threshold that a counter may be compared with.
    if calls and (counters := _counters(source, first[0])):
        calls.append({**calls[-1], **{x: np.asarray(calls[-1][x] + _MUCH_LATER) for x in counters}})
    examples: list[Example] = []
    for inputs in calls:
        with contextlib.suppress(UsageError):  # The source does not take this state.
            examples += examples_for(inputs)
    return tuple(examples)


def _run_of_calls(source: Source, first: Sequence[Values]) -> Iterator[Values]:
    """The inputs of the second call and on, with what the source left after the call before."""
    # A NaN would stay in the state, and hide every later error.
    finite = [x for x in first if all(np.isfinite(x[name]).all() for name in source.updates)]
    feeds = finite or first
    outputs = feeds[0]
    for number in range(1, max(_CHECKED_CALLS)):
        carried = {target: outputs[name] for name, target in source.updates.items()}
        inputs = {**_inputs(source, feeds[number % len(feeds)]), **carried}
        try:
            outputs = dict(zip(source.outputs, source.run(inputs), strict=True))
        except UsageError:  # A cache is full.
            return
        yield inputs


def _inputs(source: Source, example: Values) -> Values:
    return {declared.name: example[declared.name] for declared in source.inputs}


def _counters(source: Source, example: Values) -> list[str]:
    """The state that holds one number, and grew in this call."""
    return [
        target
        for name, target in source.updates.items()
        if target in source.state
        and example[name].size == 1
        and example[name].itemsize >= 4
        and example[name] > example[target]
    ]
