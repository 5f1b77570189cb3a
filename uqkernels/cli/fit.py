"""`uqkernels fit`: tune VAUQ and calibrate a risk, from labelled results."""

import argparse
from pathlib import Path
from typing import Any

from uqkernels.cli import _common
from uqkernels.cli._results import check_inputs, check_output, say, say_left_out, show_table
from uqkernels.errors import InputError
from uqkernels.evaluation._extra import require
from uqkernels.vauq.calibration import Calibration

_NAMES = {
    "risk": "risk",
    "entropy": "entropy",
    "tuned_vauq": "tuned VAUQ",
    "probe": "probe",
    "kind_and_answer": "control: kind and answer text",
}


def _share(text: str) -> float:
    """An argparse type: a fraction such as 0.1 or 10%."""
    try:
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = 0
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a share above 0 and below 1, such as 0.1 or 10%")
    return value


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "fit", help="learn the probability that an answer is wrong, from the results of `run`"
    )
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="one or more files from `uqkernels run`"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("calibration.json"),
        metavar="FILE",
        help="the calibration (default: %(default)s)",
    )
    parser.add_argument(
        "--max-error",
        type=_share,
        default=0.1,
        metavar="SHARE",
        help="find a threshold at which at most this share of the answers shown is wrong (default: 0.1)",
    )
    parser.add_argument(
        "--confidence", type=_share, default=0.9, metavar="SHARE", help="how sure that bound must be (default: 0.9)"
    )
    parser.add_argument(
        "--replay", choices=("exact", "cached"), help="the mode to calibrate (default: the first that `run` recorded)"
    )
    parser.add_argument("--by", metavar="COLUMN", help="the column that tells kinds of question apart (default: kind)")
    parser.add_argument("--no-probe", action="store_true", help="use only the VAUQ score, and no hidden states")
    parser.add_argument("--seed", type=int, default=0, help="the seed for splitting the data (default: 0)")
    _common.add_json_option(parser)
    parser.set_defaults(run=run)


def _show_figures(measured: dict[str, Any]) -> None:
    from uqkernels.evaluation.analysis.compare import headline, with_interval

    say(f"Cross-validated, with each image in one fold: {headline(measured)}, {measured['images']} images", "bold")
    overall = measured["out_of_fold"]
    rows = [
        [title, with_interval(overall[name]), "" if name == "entropy" else with_interval(overall[name], True)]
        for name, title in _NAMES.items()
        if name in overall
    ]
    show_table(("Score", "AUROC (95%)", "Gain over entropy (95%)"), rows)
    floor = measured["calibration_floor"]
    say(
        f"The risk's calibration error is {measured['calibration_error']:.1%}. An exactly calibrated score shows "
        f"{floor['mean']:.1%} on this many items, and up to {floor['p95']:.1%} in 19 of 20 samples.",
        gap=True,
    )
    if not measured["unseen_kind"]:
        say("The results have only one kind of question, so an unseen kind cannot be tested (see --by).", gap=True)
        return
    name = "probe" if "probe" in overall else "tuned_vauq"
    say(f"Control: the {_NAMES[name]}'s AUROC on each kind of question, fitted with that kind and without it", "bold")
    rows = []
    for kind, unseen in measured["unseen_kind"].items():
        seen = measured["within_kind"][kind]
        if note := seen.get("note") or unseen.get("note"):
            rows.append([kind, note])
        else:
            areas = (f"{100 * x['auroc']:.1f}" for x in (seen["entropy"], seen[name], unseen[name]))
            rows.append([kind, *areas, with_interval(unseen[name], True)])
    show_table(("Kind", "Entropy", "Kind seen", "Kind unseen", "Unseen: gain over entropy (95%)"), rows)


def _show_choices(calibration: Calibration, tried_probe: bool) -> None:
    config, measured = calibration.config.to_json(), calibration.measured
    say(
        "Tuned: layers {layers[0]}:{layers[1]}, mask ratio {mask_ratio:g}, alpha {alpha:g}, {replay} replay.".format(
            **config
        )
    )
    if calibration.state_layer is not None:
        say(
            "The risk comes from the probe, which won in cross-validation. A probe learns this model's habits on this "
            "task, as the controls show: on another kind of question it can be worse than entropy. Fit on questions "
            "like yours."
        )
    else:
        say("The risk comes from tuned VAUQ" + (": the probe did not win in cross-validation." if tried_probe else "."))
    most, sure = (f"{100 * (x or 0):g}%" for x in (calibration.max_error, calibration.confidence))
    goal = f"at most {most} of the answers shown are wrong, with {sure} confidence"
    if calibration.threshold is None:
        say(f"The data cannot support a threshold at which {goal}. It takes more images, or a higher --max-error.")
        return
    test = measured["threshold_test"]
    say(
        f"Threshold: show an answer when its risk is at most {calibration.threshold:.3f}. Then {goal}, for new images "
        f"and questions like these. Of {test['items']} held-out images' answers it shows {test['shown']}, "
        f"{test['wrong']} of them wrong. The risk was fitted on the other images' {measured['trained_on']} items."
    )


def run(args: argparse.Namespace) -> None:
    check_output(args.out, args.results)
    check_inputs(args.results)
    require("sklearn")
    from uqkernels.evaluation.analysis import fitting, labelled

    with _common.status("Fitting"):
        data = labelled.read_labelled(args.results, features=True, free=["alpha", "calibration"])
        if args.by is not None and args.by != "file" and not data.has_column(args.by):
            raise InputError(f"the results have no column {args.by!r}")
        options = (args.max_error, args.confidence, args.by or "kind", args.seed % 2**32, not args.no_probe)
        calibration = fitting.fit(data, args.replay, *options)
    calibration.save(args.out)
    if args.json:
        content = {name: value for name, value in calibration.to_json().items() if name != "weights"}
        _common.print_json({"out": str(args.out), **content, "left_out": dict(data.left_out)})
        return
    _show_figures(calibration.measured)
    _show_choices(calibration, not args.no_probe)
    say_left_out(data.left_out)
    say(f"Calibration: {args.out}")
