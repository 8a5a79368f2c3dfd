"""capacity: what a Mamba pool sizing keeps, by the spec and with --verify on the real cores."""

from dataclasses import asdict, replace

from radixspec.campaigns.refutations import Refuted, refutation
from radixspec.campaigns.targets import describe_run, head_of, start
from radixspec.differential.errors import CannotCheck
from radixspec.invariants.proofs.evidence import Row, breakage, differences, list_values
from radixspec.options import CapacityOptions
from radixspec.reports.forecast import forecast, sizing_of
from radixspec.reports.report import Report


def capacity(options: CapacityOptions, report: Report) -> None:
    expected = forecast(sizing_of(options))
    report.extra, report.sections = expected.as_json(), ["\n".join(expected.lines())]
    if not options.verify:
        return
    with start(replace(options, tiers=("device",), drivers=("directed",)), head_of(options)) as target:
        describe_run(report, target)
        for core in options.cores:
            inputs = asdict(expected.sizing) | {"core": core}
            (seen,) = target.invoke("probes.apart:run", probe="capacity:serve", inputs=[inputs])
            if "lacks" in seen:
                raise CannotCheck(f"this SGLang lacks {seen['lacks']}. Choose another policy, or a newer release.")
            row = Row(inputs, seen)
            if found := breakage(row) or differences(row, expected.found._asdict()):
                report.findings.append(refutation([Refuted("capacity", list_values(inputs), found)]))
            else:
                report.notes.append(f"the real cache on the {core} core agrees")
