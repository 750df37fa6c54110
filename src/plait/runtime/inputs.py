"""Making a node's input out of what has arrived on its links: as one value, or as one stream."""

from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

from plait.annotations import FieldError, Fit, is_dict_like, show_type
from plait.errors import GraphRunError, MappingError, MergeError, StreamClosedError
from plait.graph.definition import FieldPath, show_name
from plait.graph.forms import spread
from plait.graph.plan import Expectation, Wire
from plait.runtime import body
from plait.runtime.visit import Visit
from plait.schedule import Arrivals
from plait.streams import merge
from plait.streams.feed import Cursor, Feed, Flow
from plait.streams.stream import pour

Work = Callable[[Visit], Coroutine[Any, Any, None]]
Spawn = Callable[[Visit, Work], None]
"""Runs some work as a job of the graph, which ends the visit's feed."""

_STATIC = -1


async def await_orderings(visit: Visit, arrivals: Arrivals) -> None:
    """An edge that carries no data orders two nodes, so it waits for the end of its source's stream."""
    for link, output in arrivals:
        if type(output) is Flow and is_ordering(visit, link):
            await output.feed.finished()


def is_at_hand(visit: Visit) -> bool:
    """Whether the node's code can start without waiting for the end of a stream."""
    unfinished = [link for link, output in visit.arrivals if type(output) is Flow and not output.feed.ended]
    if (visit.node.pre or visit.form).takes_stream:
        return not any(is_ordering(visit, link) for link in unfinished)
    return not unfinished


def is_ordering(visit: Visit, link: int) -> bool:
    wire = visit.scope.plan.wires.get(link)
    return wire is not None and not wire.data and not wire.edge.conditional


async def assemble(visit: Visit, arrivals: Arrivals, spawn: Spawn | None) -> Any:
    """The input as one value. In it, a parameter that takes a stream gets one, for which `spawn` is needed."""
    node, wires = visit.node, visit.scope.plan.wires
    if len(arrivals) == 1 and not (node.merge or node.static) and node.parameters is None:
        ((link, output),) = arrivals
        if (wire := wires.get(link)) and wire.data and not wire.into:
            return await _convert(visit, wire, output)
    parts = _Parts(visit)
    for link, output in arrivals:
        wire = wires.get(link)
        if wire is None:
            parts.wholes.append((link, await body.value_of(visit, output) if type(output) is Flow else output))
        elif spawn and wire.data and wire.into and _is_stream_parameter(visit, wire.into):
            plain = wire._replace(into=None)
            flow = _relay(visit, spawn, [output], partial(_converted, wire=plain, source=output))
            parts.add(link, wire.into, visit.read(flow, hold=False))
        elif wire.data:
            parts.add(link, wire.into, await _convert(visit, wire, output))
    if node.merge:
        try:
            parts.wholes = [(_STATIC, await body.apply(visit, node.merge, [value for _, value in parts.wholes]))]
        except Exception as error:
            _blame(visit, MergeError, f"merge= of {show_name(node.name)}", error)
    return parts.build()


def open_stream(visit: Visit, arrivals: Arrivals, spawn: Spawn) -> Flow[Any]:
    """The input as one stream. Dicts are mapped and merged chunk by chunk, and anything else is joined first."""
    node, wires = visit.node, visit.scope.plan.wires
    sent = [(link, output) for link, output in arrivals if link not in wires or wires[link].data]
    alone = len(sent) == 1 and not node.static and not node.merge
    if alone and sent[0][0] not in wires:
        return sent[0][1] if type(sent[0][1]) is Flow else Flow.of([sent[0][1]])
    outputs = [output for _, output in sent]
    if alone and not wires[sent[0][0]].into:
        return _relay(visit, spawn, outputs, partial(_converted, wire=wires[sent[0][0]], source=outputs[0]))
    streams = any(type(output) is Flow for output in outputs)
    if streams and not node.merge and is_dict_like(node.input_type) is not Fit.NO:
        return _relay(visit, spawn, outputs, partial(_merged, arrivals=sent))

    async def boxed(relay: Visit) -> AsyncIterator[Any]:
        yield await assemble(relay, sent, spawn)

    return _relay(visit, spawn, outputs, boxed)


def check_merge(visit: Visit, arrivals: Arrivals) -> None:
    """Raise the conflict, if any, among values and ended streams that their node will not read, or not yet."""
    plan, owners = visit.scope.plan, _Owners(visit)
    for link, output in arrivals:
        if link not in plan.wires and not visit.node.merge and visit.node.parameters is None and len(arrivals) > 1:
            for chunk in output.chunks() if type(output) is Flow else [output]:
                owners.claim_all(link, chunk)


def verify(visit: Visit, expects: Expectation, value: Any, what: object, *, chunk: bool = False) -> Any:
    """Return the value, if it fits."""
    check = expects.chunk if chunk else expects.value
    if check is not None and (actual := check(value)) is not None:
        raise visit.scope.value_error(
            MappingError, visit.node, f"{what} expected {show_type(expects.type)}, and got {actual}"
        )
    return value


class _Owners:
    """Which link has filled which field of an input."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.links: dict[FieldPath, int] = dict.fromkeys(visit.node.static, _STATIC)
        self.outer: dict[FieldPath, int] = {path[:n]: _STATIC for path in self.links for n in range(1, len(path))}

    def claim(self, link: int, path: FieldPath) -> None:
        rivals = [self.links.setdefault(path, link), self.outer.get(path, link)]
        for length in range(1, len(path)):
            rivals.append(self.links.get(path[:length], link))
            self.outer[path[:length]] = link
        for rival in rivals:
            if rival != link:
                both = f"{self._sender(rival)} and {self._sender(link)} both send {'.'.join(map(str, path))!r}"
                raise self._error(f"{both}; give each its own key, or give the node a merge= function")

    def claim_all(self, link: int, value: Any) -> None:
        if not isinstance(value, Mapping):
            what = f"{type(value).__name__} from {self._sender(link)} arrived together with another value"
            raise self._error(f"{what}; send each into= its own field, or give the node a merge= function")
        for key in value:
            self.claim(link, (key,))

    def _sender(self, link: int) -> str:
        return "static=" if link == _STATIC else show_name(self.visit.scope.plan.edges[link].source)

    def _error(self, message: str) -> MergeError:
        return self.visit.scope.value_error(
            MergeError, self.visit.node, f"at {show_name(self.visit.node.name)}, {message}"
        )


class _Parts:
    """The whole values and the fields that make up one input."""

    def __init__(self, visit: Visit) -> None:
        self.visit = visit
        self.wholes: list[tuple[int, Any]] = []
        self.fields: list[tuple[int, FieldPath, Any]] = []

    def add(self, link: int, into: FieldPath | None, value: Any) -> None:
        if into:
            self.fields.append((link, into, value))
        else:
            self.wholes.append((link, value))

    def build(self) -> Any:
        visit, node, wholes = self.visit, self.visit.node, self.wholes
        held = visit.scope.plan.schedule.held
        if node.form and node.form.ignores_input and not wholes:
            return None
        if len(wholes) == 1 and not node.static and node.parameters is None:
            is_complete = not isinstance(wholes[0][1], Mapping) and all(link in held for link, _, _ in self.fields)
            if is_complete or not self.fields:
                return wholes[0][1]
        values: dict[FieldPath, Any] = {path: value for _, path, value in self.fields if len(path) == 1}
        if wholes or node.static or len(values) < len(self.fields):
            values = self._claimed()
        try:
            built = node.build(values)
        except Exception as error:
            _blame(visit, MappingError, f"the input of {show_name(node.name)}", error)
        return built if node.parameters is None else self._arguments(built)

    def _claimed(self) -> dict[FieldPath, Any]:
        """All the fields, where two might be the same or lie one within the other."""
        node, held = self.visit.node, self.visit.scope.plan.schedule.held
        owners, values = _Owners(self.visit), dict(node.static)
        for link, whole in self.wholes:
            whole = whole if node.parameters is None or isinstance(whole, Mapping) else spread(whole, node.parameters)
            owners.claim_all(link, whole)
            values |= {(key,): value for key, value in whole.items()}
        newer = {path[0] for path in values}.difference(path[0] for path in node.static) if held else ()
        for link, path, value in self.fields:
            if link not in held or path[0] not in newer:
                owners.claim(link, path)
                values[path] = value
        return values

    def _arguments(self, fields: dict[str, Any]) -> Any:
        node = self.visit.node
        for name, parameter in (node.parameters or {}).items():
            if name not in fields and parameter.required:
                remedy = "send a field of that name, or an edge with into=, or give it a default"
                if "ctx" in (node.parameters or ()):
                    remedy = "annotate ctx as Context"
                message = f"nothing arrived for the parameter {name!r} of {node.name!r}; {remedy}"
                raise self.visit.scope.value_error(MappingError, self.visit.node, message)
            if parameter.streams and name in fields and not hasattr(fields[name], "__aiter__"):
                fields[name] = self.visit.read(fields[name])
        return self.wholes[0][1] if node.spec.update and len(self.wholes) == 1 and not self.fields else fields


def _is_stream_parameter(visit: Visit, path: FieldPath) -> bool:
    parameter = (visit.node.parameters or {}).get(path[0])
    return parameter is not None and parameter.streams and len(path) == 1


def _blame(visit: Visit, kind: type[GraphRunError], what: object, error: Exception) -> NoReturn:
    if isinstance(error, FieldError):
        raise visit.scope.value_error(kind, visit.node, f"in {what}, {error.message}: {error.remedy}") from None
    if visit.scope.run.owns(error) or visit.closed:
        raise error
    raise visit.scope.value_error(kind, visit.node, f"{what} raised {type(error).__name__}: {error}") from error


async def _convert(visit: Visit, wire: Wire, source: Any) -> Any:
    """The whole value that a link delivers."""
    if wire.via and wire.via.takes_stream:
        return body.join(visit, [chunk async for chunk in _converted(visit, wire, source)], wire.via.output_type)
    value = await body.value_of(visit, source) if type(source) is Flow else source
    try:
        value = wire.take(value) if wire.take else value
        if wire.via_expects:
            verify(visit, wire.via_expects, value, f"via= on {wire.edge}")
        value = await body.apply(visit, wire.via, value) if wire.via else value
    except Exception as error:
        _blame(visit, MappingError, wire.edge, error)
    if wire.expects:
        verify(visit, wire.expects, value, wire.edge)
    return value


async def _converted(visit: Visit, wire: Wire, source: Any) -> AsyncIterator[Any]:
    """The chunks that a link delivers."""
    if wire.via and not wire.via.takes_stream and not wire.via.gives_stream:
        yield await _convert(visit, wire, source)
        return
    chunks: Any = visit.read(source)
    source = None  # which would keep every chunk in memory
    try:
        if wire.take:
            visit.own(chunks := _taken(visit, wire, chunks))
        if wire.via:
            given = chunks if wire.via.takes_stream else body.join(visit, [each async for each in chunks], Any)
            started = body.start(visit, wire.via, given, inline=True)
            chunks = started if wire.via.gives_stream else visit.read(await started)
        async for chunk in chunks:
            if wire.expects:
                verify(visit, wire.expects, chunk, wire.edge, chunk=True)
            yield chunk
    except Exception as error:
        _blame(visit, MappingError, wire.edge, error)


async def _taken(visit: Visit, wire: Wire, chunks: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """One field of each dict that has it. Chunks of any other type are parts of one value, so they are joined first."""
    assert wire.take is not None
    others, found = [], False
    async for chunk in chunks:
        if _is_nested_dict(chunk, wire.edge.take or ()):
            try:
                field = wire.take(chunk)
            except FieldError:
                continue
            found = True
            yield field
        else:
            others.append(chunk)
    if others or not found:
        yield wire.take(body.join(visit, others, dict))


def _is_nested_dict(chunk: Any, path: FieldPath) -> bool:
    for key in path:
        if not isinstance(chunk, Mapping):
            return False
        chunk = chunk.get(key, {})
    return True


async def _merged(visit: Visit, arrivals: Arrivals) -> AsyncIterator[Any]:
    wires, owners = visit.scope.plan.wires, _Owners(visit)

    async def keyed(link: int, chunks: AsyncIterator[Any], into: FieldPath | None) -> AsyncIterator[Any]:
        if into:
            owners.claim(link, into)
        async for chunk in chunks:
            if not into:
                owners.claim_all(link, chunk)
            yield _nested(into or (), chunk)

    def one(link: int, source: Any) -> AsyncIterator[Any]:
        wire = wires.get(link)
        chunks = _converted(visit, wire, source) if wire else visit.read(source)
        visit.own(chunks)
        return keyed(link, chunks, wire and wire.into)

    streams = [one(link, source) for link, source in arrivals]
    arrivals.clear()
    for path, value in visit.node.static.items():
        yield _nested(path, value)
    visit.own(merged := streams[0] if len(streams) == 1 else merge(*streams))
    async for chunk in merged:
        yield chunk


def _nested(path: FieldPath, value: Any) -> Any:
    for key in reversed(path):
        value = {key: value}
    return value


class Intake(Feed[Any]):
    """A graph's input stream. Unlike a node's, it need not be read to its end."""

    __slots__ = ()


class _Relay(Visit):
    """A job that fills a stream for a node. It goes on to the end, and finds any error, whether or not that is read."""

    feed: Feed[Any]
    make: Callable[[Visit], AsyncIterator[Any]]

    async def run(self) -> None:
        chunks = self.make(self)
        del self.make  # which holds the sources from their start
        try:
            if not self.closed:
                await pour(chunks, self.feed)
        except StreamClosedError:
            if not self.closed:
                raise
        finally:
            await self.end()

    async def aclose(self) -> None:
        self.closed = True
        for cursor in self.owned or ():
            if isinstance(cursor, Cursor):
                cursor.close()


def _relay(
    visit: Visit, spawn: Spawn, sources: Iterable[Any], make: Callable[[Visit], AsyncIterator[Any]]
) -> Flow[Any]:
    relay = _Relay(visit.scope, visit.node, visit.parent)
    relay.feed, relay.make = Feed(visit.node.input_type), make
    relay.sources = [source.feed for source in sources if type(source) is Flow]
    if relay.sources and all(isinstance(feed, Intake) for feed in relay.sources):
        visit.own(relay)
    spawn(relay, lambda _: relay.run())
    return Flow(relay.feed)
