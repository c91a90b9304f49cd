"""Ask-and-tell searches: generators that yield a list of queries and are sent the responses in order."""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import Any

type AskTellGenerator[Query, Response, Result] = Generator[list[Query], list[Response], Result]


def merge_searches[Query, Response, Result](
    searches: Iterable[AskTellGenerator[Query, Response, Result]],
) -> AskTellGenerator[Query, Response, list[Result]]:
    """Run `searches` in lockstep, concatenating their queries in each round. Return their results."""
    generators = dict(enumerate(searches))
    results: list[Any] = [None] * len(generators)
    responses: dict[int, Any] = dict.fromkeys(generators)
    while True:
        pending = {}
        for index, response in responses.items():
            try:
                pending[index] = generators[index].send(response)
            except StopIteration as stop:
                results[index] = stop.value
        if not pending:
            return results
        flat_responses = iter((yield [query for queries in pending.values() for query in queries]))
        responses = {index: list(islice(flat_responses, len(queries))) for index, queries in pending.items()}


def nest_search[OuterQuery, OuterResponse, Result, Query, Response](
    search: AskTellGenerator[OuterQuery, OuterResponse, Result],
    create_subsearch: Callable[[OuterQuery], AskTellGenerator[Query, Response, OuterResponse]],
) -> AskTellGenerator[Query, Response, Result]:
    """Answer each query of `search` with the result of `create_subsearch(query)`, merged within a round."""
    response: Any = None
    while True:
        try:
            queries = search.send(response)
        except StopIteration as stop:
            return stop.value
        response = yield from merge_searches(map(create_subsearch, queries))


def run_search[Query, Response, Result](
    search: AskTellGenerator[Query, Response, Result], evaluate: Callable[[list[Query]], list[Response]]
) -> Result:
    """Run `search` to completion, calling `evaluate` on each round's queries."""
    response: Any = None
    while True:
        try:
            queries = search.send(response)
        except StopIteration as stop:
            return stop.value
        response = evaluate(queries)
