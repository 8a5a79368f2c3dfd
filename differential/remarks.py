"""A few words on what a step did, for the story of a failure."""

from collections.abc import Iterator

from radixspec.invariants.observation import Call, Observation, describe, flatten
from radixspec.invariants.violation import LABELS

MOST = 3


def remark(seen: Observation) -> str:
    return "; ".join(list(dict.fromkeys(text for call in flatten(seen.calls) for text in _remarks(call)))[:MOST])


def _remarks(call: Call) -> Iterator[str]:
    args, result = call.args, call.result
    match call.name:
        case "admission" if not result["admitted"]:
            yield f"{args['request']} is refused"
        case "admission" if result["hit"]:
            yield f"{args['request']} hits {result['hit']}"
        case "retract":
            yield f"{args['request']} is retracted"
        case "insert" if args["key"].units:
            yield f"inserts {len(args['key'].units)}" + (f" with floor {args['floor']}" if args["floor"] else "")
        case "evict_leaf" | "demote" | "drop_subtree" if result["freed"]:
            yield f"evicts {describe(args['node'])}"
        case "next_victim" | "finish_inner" | "path_cap" if result["freed"]:
            yield f"drops inner {' and '.join(LABELS[component] for component in result['freed'])}"
        case "commit_backup":
            yield "starts a backup"
        case "finish_backup":
            yield "sees a backup's ack"
        case "commit_load":
            yield f"loads {describe(args['node'])} back"
        case "insert_host":
            yield f"fetches {len(args['slots'])} tokens from storage"
        case "evict_host" if result["freed_on_host"]:
            yield "frees host slots"
