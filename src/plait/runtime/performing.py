"""One visit from start to finish: its input, hooks, middleware, body and record."""

from typing import TYPE_CHECKING, Any

from plait.annotations import FieldError, updated
from plait.errors import MappingError
from plait.graph.forms import Form
from plait.runtime import body, inputs, nesting
from plait.runtime.endpoints import outgoing
from plait.runtime.routing import route
from plait.runtime.scope import CURRENT
from plait.runtime.state import find_state, hooked
from plait.runtime.visit import Visit
from plait.streams import Stream, concat
from plait.streams.feed import Flow

if TYPE_CHECKING:
    from plait.runtime.frame import Frame


async def perform(frame: Frame, visit: Visit) -> None:
    """A stream is published before it is made, and ends only once it is recorded. A value is recorded first."""
    CURRENT.set(visit)
    node, watch, recorder = visit.node, visit.scope.watch, frame.recorder
    kept = Flow(visit.feed) if visit.feed is not None and (recorder or (watch and node.has_plain_form)) else None
    try:
        try:
            output = await _produce(frame, visit, await _input(frame, visit))
        except BaseException as error:
            await visit.end(error)
            raise
        if visit.owned or visit.paused:
            await visit.release()
        for feed in visit.after:
            await feed.finished()
        if kept is not None:
            output = _as_kept(visit, kept)
        if node.post is not None and node.post.is_plain:
            with find_state(visit, node.post.state_type).lock:  # no other change may come before the hook's record
                output = hooked(visit, node.post, output)
                if recorder:
                    recorder.finished(visit, output)
        elif recorder:
            recorder.finished(visit, output)
    except BaseException as error:
        if watch is not None:
            watch.failed(visit, error)
        raise
    finally:
        visit.closed = True
    if watch is not None:
        watch.ended(visit, output)
    if visit.feed is not None:
        if recorder:
            await recorder.journal.flush()
    elif node.branches:
        await choose(frame, visit, output)
    else:
        if recorder and not recorder.is_in_item:
            await recorder.journal.flush()
        frame.settle(visit, output, ())


async def choose(frame: Frame, visit: Visit, output: Any) -> None:
    """Settle a node that has branches. A choice made early, on a stream, takes effect before it is recorded."""
    router = Visit(visit.scope, visit.node, visit.parent)
    CURRENT.set(router)
    if frame.recorder:
        await frame.recorder.choose(visit, router, output)
    else:
        frame.settle(visit, output, await route(router, output))


async def _start(visit: Visit, value: Any) -> body.Started:
    visit.attempts += 1
    form = visit.form
    if form.takes_stream and not isinstance(value, Stream):
        value = visit.read(value)
    if visit.scope.watch is not None:
        await visit.scope.watch.started(visit, value)
    return start_node(visit, value)


def start_node(visit: Visit, value: Any) -> body.Started:
    """Start the node's own code in the visit's form: here, or on the queue where it is placed."""
    if visit.node.spec.queue and (host := visit.scope.run.host) is not None:
        return host.place(visit, visit.node.spec.queue, visit.form, value)
    if visit.form.style == "graph":
        return nesting.start(visit, value)
    return body.start(visit, visit.form, value, inline=visit.node.spec.inline)


async def _input(frame: Frame, visit: Visit) -> Any:
    node, arrivals = visit.node, visit.arrivals
    visit.arrivals = []
    if visit.sources:
        await inputs.await_orderings(visit, arrivals)
    if (node.pre or visit.form).takes_stream:
        value = visit.read(inputs.open_stream(visit, arrivals, frame.jobs.spawn))
    elif node.direct and len(arrivals) == 1:
        value = await body.value_of(visit, arrivals[0][1]) if visit.sources else arrivals[0][1]
    else:
        value = await inputs.assemble(visit, arrivals, frame.jobs.spawn)
    if (pre := node.pre) is None:
        return value
    state = find_state(visit, pre.state_type)
    if pre.is_plain:
        return state.call(lambda current: pre.call((value, current), visit.context(pre.state_type)), visit, "pre")
    started = body.start(visit, pre, (value, state.value), inline=True)
    return Stream(started) if pre.gives_stream and visit.form.takes_stream else await body.whole(visit, pre, started)


async def _produce(frame: Frame, visit: Visit, value: Any) -> Any:
    """Return the output, or write it to the visit's feed."""
    node, scope, form = visit.node, visit.scope, visit.form
    if visit.flow is not None and not (node.graph and node.graph.marked):
        frame.publish(visit)
    endpoint = scope.wiring and scope.wiring.endpoints.get(node.index)
    made: Any
    if endpoint:
        made = endpoint(value, visit.context(form.state_type))
        streams = made.streams
    else:
        made, streams = await _start(visit, value), form.gives_stream
    if streams and (endpoint or (scope.watch and scope.watch.sinks)):
        visit.own(made := outgoing(visit, made, shown=form.gives_stream))

    post = node.post
    if streams and (node.spec.update or not (post.takes_stream if post else visit.streams)):
        made, streams = body.joined(visit, made, form.output_type), False
    if not streams:
        made = await made
        if node.spec.update:
            made = with_changes(visit, value, made)
    if post is not None and not post.is_plain:
        made, streams = await _stream_hook(visit, post, made, streams), post.gives_stream
    if visit.feed is None:
        return made
    await _pump(frame, visit, made if streams else visit.read(made))
    return Flow.of(())


async def _stream_hook(visit: Visit, hook: Form, made: Any, streams: bool) -> Any:
    given = (Stream(made) if streams else visit.read(made)) if hook.takes_stream else made
    started = body.start(visit, hook, (given, find_state(visit, hook.state_type).value), inline=True)
    return started if hook.gives_stream else await started


async def _pump(frame: Frame, visit: Visit, chunks: Any) -> None:
    feed = visit.feed
    assert feed is not None
    if visit.flow is not None:  # a nested graph with marks, which can no longer pause once its first chunk is out
        async for chunk in chunks:
            feed.put(chunk)
            break
        frame.publish(visit)
    put = feed.put
    async for chunk in chunks:
        if put(chunk):
            await feed.make_room()


def _as_kept(visit: Visit, flow: Flow[Any]) -> Any:
    """A node that also has a plain form has the same output on record in either."""
    chunks = flow.chunks()
    return concat(chunks, flow.feed.of) if visit.node.has_plain_form else Flow.of(chunks, flow.feed.of)


def with_changes(visit: Visit, value: Any, changes: Any) -> Any:
    """The output of a node that has `update=True`."""
    if changes is not None and not hasattr(changes, "items"):
        fault = f"so it must return a dict or None, not {type(changes).__name__}"
    else:
        try:
            return updated(value, changes or {})
        except FieldError as error:
            fault = f"and {error.message}: {error.remedy}"
    raise visit.scope.value_error(MappingError, visit.node, f"{visit.node.name!r} has update=True, {fault}")
