"""`uqkernels fit`: calibrate an answer's risk, or a claim's or a field's doubt, from labelled results."""

import argparse
from pathlib import Path
from typing import Any

from uqkernels.cli import _common, _outputs
from uqkernels.cli._results import (
    add_unit_option,
    check_inputs,
    check_output,
    say_left_out,
    share,
    show_cut_offs,
    show_table,
)
from uqkernels.cli._terminal import say
from uqkernels.errors import InputError
from uqkernels.evaluation._extra import require
from uqkernels.scoring.calibration import FORMAT, Calibration, fitted_settings

_DEFAULT_OUT = Path("calibration.json")
_NAMES = {
    "risk": "risk",
    "fitted": "fitted doubt",
    "doubt": "doubt as it was run",
    "logprob": "summed log-probability",
    "entropy": "entropy",
    "tuned_vauq": "tuned VAUQ",
    "probe": "probe",
    "kind_and_answer": "control: kind and answer text",
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "fit", help="learn the probability that an answer, a claim or a field is wrong, from the results of `run`"
    )
    parser.add_argument(
        "results", nargs="+", type=Path, metavar="RESULTS", help="one or more files from `uqkernels run`"
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=_DEFAULT_OUT,
        metavar="FILE",
        help="the calibration (default: %(default)s, unless that is one for another model, unit or settings)",
    )
    _outputs.add_overwrite_option(parser)
    add_unit_option(parser)
    parser.add_argument(
        "--no-labels",
        action="store_true",
        help="set the scales and the cut-off of an object's doubt, by scoring each description on another photo",
    )
    parser.add_argument("--device", help="where --no-labels runs the model (default: a GPU if there is one)")
    parser.add_argument(
        "--max-error",
        type=share,
        default=0.1,
        metavar="SHARE",
        help="find a threshold at which at most this share of what is kept is wrong (default: 0.1)",
    )
    parser.add_argument(
        "--confidence", type=share, default=0.9, metavar="SHARE", help="how sure that bound must be (default: 0.9)"
    )
    parser.add_argument(
        "--replay", choices=("exact", "cached"), help="the mode to calibrate (default: the first that `run` recorded)"
    )
    parser.add_argument("--by", metavar="COLUMN", help="the column that tells kinds of question apart (default: kind)")
    parser.add_argument(
        "--no-probe",
        action="store_true",
        help="use no hidden states; for claims and fields, only rescale the default doubt",
    )
    parser.add_argument("--seed", type=int, default=0, help="the seed for splitting the data (default: 0)")
    _common.add_json_option(parser)
    parser.set_defaults(run=run)


def _show_figures(measured: dict[str, Any], unit: str, score: str, baseline: str) -> None:
    from uqkernels.evaluation.analysis.compare import headline, with_interval

    say(f"Cross-validated, with each image in one fold: {headline(measured)}, {measured['images']} images", "bold")
    overall = measured["out_of_fold"]
    rows = [
        [title, with_interval(overall[name]), "" if name == baseline else with_interval(overall[name], True)]
        for name, title in _NAMES.items()
        if name in overall
    ]
    show_table(("Score", "AUROC (95%)", f"Gain over {baseline} (95%)"), rows)
    floor = measured["calibration_floor"]
    say(
        f"The {score}'s calibration error is {measured['calibration_error']:.1%}. An exactly calibrated score shows "
        f"{floor['mean']:.1%} on this many items, and up to {floor['p95']:.1%} in 19 of 20 samples.",
        gap=True,
    )
    show_cut_offs(unit, score, measured["cut_offs"])


def _show_controls(measured: dict[str, Any]) -> None:
    from uqkernels.evaluation.analysis.compare import with_interval

    if not measured["unseen_kind"]:
        say("The results have only one kind of question, so an unseen kind cannot be tested (see --by).", gap=True)
        return
    name = "probe" if "probe" in measured["out_of_fold"] else "tuned_vauq"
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
    config = calibration.config.to_json()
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
    if calibration.reask:
        say("It also uses re-asking, in each figure above but entropy's and the control's. In Python, pass processor=.")


def _show_threshold(calibration: Calibration, score: str) -> None:
    from uqkernels.evaluation.analysis.cut_offs import advice

    measured, unit = calibration.measured, calibration.unit
    most, sure = (f"{100 * (x or 0):g}%" for x in (calibration.max_error, calibration.confidence))
    goal = f"at most {most} of the {unit}s shown are wrong, with {sure} confidence"
    cut_off = measured.get("cut_off", calibration.threshold)
    if test := measured.get("threshold_test"):
        say(
            f"Threshold: show the {unit}s whose {score} is at most {cut_off:.3f}. Then {goal}, for new images and "
            f"questions like these. Of {test['items']} held-out images' {unit}s it shows {test['shown']}, "
            f"{test['wrong']} of them wrong. The fit used the other images' {measured['trained_on']} items."
        )
    else:
        say(f"The data cannot support a threshold at which {goal}. It takes more images, or a higher --max-error.")
        say(advice(measured["suggested"], calibration.max_error or 0))
    if calibration.rules:
        say(f"With this calibration, a {unit} is doubtful when its doubt is above {cut_off:.4g}.")


def _keep_another_calibration(args: argparse.Namespace, unit: str, settings: dict[str, Any]) -> None:
    """A file that the user did not name is replaced only by a new fit of the same thing."""
    from uqkernels.evaluation.run.results import differences

    if args.out is _DEFAULT_OUT and not args.overwrite and args.out.is_file() and args.out.stat().st_size:
        earlier = Calibration.load(args.out)
        if other := differences({"unit": earlier.unit, **earlier.settings}, {"unit": unit, **settings}):
            raise InputError(f"{args.out} holds a calibration with {other}: name another file with --out")


def _without_labels(args: argparse.Namespace) -> None:
    from uqkernels.evaluation.analysis import unlabelled_fitting

    if args.unit == "field" or args.replay or args.by or args.no_probe:
        raise InputError("--no-labels fits the objects of descriptions, and takes no options but --out and --device")
    with _common.status("Scoring each description on another photo"):
        calibration = unlabelled_fitting.fit(args.results, args.device)
    _keep_another_calibration(args, calibration.unit, calibration.settings)
    calibration.save(args.out)
    if args.json:
        _common.print_json({"out": str(args.out), **calibration.to_json()})
        return
    say(
        "Of {items} objects in the descriptions of {images} photos, {doubtful_before:.0%} were doubtful, and now "
        "{doubtful_after:.0%} are. With no labels, the doubt is a ranking and not a probability.".format(
            **calibration.measured
        )
    )
    say(f"Calibration: {args.out}")


def run(args: argparse.Namespace) -> None:
    if args.unit != "answer" and (args.replay or args.by):
        raise InputError("--replay and --by go with --unit answer: claims and fields are fitted as `run` scored them")
    check_output(args, args.out, "the calibration", f'"{FORMAT}"'.encode())
    check_inputs(args.results)
    if args.no_labels:
        _without_labels(args)
        return
    require("sklearn")
    from uqkernels.evaluation.analysis import answer_fitting, claim_fitting, labelled

    with _common.status("Fitting"):
        by_answer, seed = args.unit == "answer", args.seed % 2**32
        data = labelled.read_labelled(args.results, features=by_answer, free=["alpha", "calibration"], unit=args.unit)
        if data.rows:
            _keep_another_calibration(args, data.unit, fitted_settings(data.settings))
        if args.by is not None and args.by != "file" and not data.has_column(args.by):
            raise InputError(f"the results have no column {args.by!r}")
        if by_answer:
            options = (args.max_error, args.confidence, args.by or "kind", seed, not args.no_probe)
            calibration = answer_fitting.fit(data, args.replay, *options)
        else:
            calibration = claim_fitting.fit(data, args.max_error, args.confidence, seed, not args.no_probe)
    calibration.save(args.out)
    if args.json:
        content = {name: value for name, value in calibration.to_json().items() if name != "weights"}
        _common.print_json({"out": str(args.out), **content, "left_out": dict(data.left_out)})
        return
    score = "risk" if by_answer else "doubt"
    _show_figures(calibration.measured, data.unit, score, data.baseline)
    if by_answer:
        _show_controls(calibration.measured)
        _show_choices(calibration, not args.no_probe)
    _show_threshold(calibration, score)
    say_left_out(data.left_out)
    say(f"Calibration: {args.out}")
