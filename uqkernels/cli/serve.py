"""`uqkernels serve`: an OpenAI-compatible server with a score on every response."""

import argparse
import dataclasses
import importlib.util
import os
import socket
from typing import Any
from urllib.parse import urlsplit

from uqkernels.cli import _calibration, _common, _engine, _methods, _ray, _terminal, _vauq
from uqkernels.errors import InputError
from uqkernels.scoring.config import VAUQConfig
from uqkernels.serving.settings import Limits, Settings


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("serve", help="serve the OpenAI API, with a score on every response")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free port (default: %(default)s)")
    parser.add_argument(
        "--api-key", metavar="KEY", help="require this key from clients (default: $UQKERNELS_API_KEY, or none)"
    )
    parser.add_argument(
        "--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: as for --model)"
    )
    parser.add_argument(
        "--image-host",
        action="append",
        default=[],
        metavar="HOST[:PORT]",
        help="allow image URLs on this host; may be repeated",
    )
    parser.add_argument(
        "--upstream",
        metavar="URL",
        help="let this OpenAI-compatible server generate, and only score here (key: $UQKERNELS_UPSTREAM_KEY)",
    )
    parser.add_argument(
        "--drain",
        type=_common.positive,
        default=60,
        metavar="S",
        help="seconds that running requests get to finish after SIGTERM (default: 60)",
    )
    parser.add_argument(
        "--no-claims", dest="claims", action="store_false", help="give a reply claims only if its request asks for them"
    )
    _common.add_ray_options(parser, "--replicas")
    limits = parser.add_argument_group("limits")
    for limit in dataclasses.fields(Limits):
        flag, meaning = "--" + limit.name.replace("_", "-"), limit.metadata["help"] + " (default: %(default)s)"
        limits.add_argument(flag, type=_common.positive, default=limit.default, metavar="N", help=meaning)
    _vauq.add_vauq_options(parser)
    _calibration.add_option(parser)
    _methods.add_options(parser, "let requests ask for these scores too")
    _common.add_model_options(parser)
    _calibration.leave_model_open(parser)
    _engine.add_option(parser)
    parser.set_defaults(run=run)


def _settings(args: argparse.Namespace) -> Settings:
    if args.upstream is not None and urlsplit(args.upstream).scheme not in ("http", "https"):
        raise InputError(f"--upstream must start with http:// or https://, unlike {args.upstream}")
    if args.upstream is not None and args.served_model_name:
        raise InputError("--served-model-name is not for --upstream, whose own names for its models are used")
    for host in args.image_host:
        if "/" in host or not host:
            raise InputError(f"--image-host takes a host, with its port if that is not the usual one, not {host!r}")
    calibration = _calibration.adopt(args)
    for name in ("layers", "mask_ratio", "alpha", "replay") if calibration else ():
        setattr(args, name, calibration and calibration.adopt(name, getattr(args, name)))
    return Settings(
        _common.model_arguments(args),
        _vauq.vauq_config(args),
        calibration,
        Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)}),
        args.api_key or os.environ.get("UQKERNELS_API_KEY"),
        tuple(host.lower() for host in args.image_host),
        args.upstream,
        os.environ.get("UQKERNELS_UPSTREAM_KEY"),
        tuple(args.methods),
        _methods.options(args),
        args.claims,
        tuple(args.served_model_name or ()),
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None


def _serve_with_vllm(args: argparse.Namespace) -> None:
    limits = [limit.name for limit in dataclasses.fields(Limits)]
    _engine.check_vllm(args, ("upstream", "ray", "image_host", *limits))
    _calibration.adopt(args)
    config = VAUQConfig(args.layers, args.mask_ratio, args.alpha, "cached")
    settings = _engine.settings(
        args, config, methods=args.methods, method_options=_methods.options(args), claims=args.claims
    )
    from uqkernels.vllm import launch, methods

    methods.select(settings)  # a wrong name is reported before the model loads
    with _listen(args.host, args.port) as listener:
        address = {"host": args.host, "port": listener.getsockname()[1]}
    if key := args.api_key or os.environ.get("UQKERNELS_API_KEY"):
        os.environ["VLLM_API_KEY"] = key  # vLLM would log it if it were an option
    _announce(args, address["port"])
    ours = {**_engine.model_options(args), **address, "served_model_name": args.served_model_name}
    defaults = {"shutdown_timeout": args.drain, "enable_request_id_headers": True}
    launch.serve(ours, settings, args.engine_arguments, defaults)


def _announce(args: argparse.Namespace, port: int) -> None:
    _terminal.console(stderr=True).print(f"Serving {args.model} at http://{args.host}:{port}/v1", soft_wrap=True)


def run(args: argparse.Namespace) -> None:
    if args.engine == "vllm":
        _serve_with_vllm(args)
        return
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "httpx", "prometheus_client"))):
        raise InputError('serving needs the serve extra: pip install ".[serve]" in a clone')
    settings = _settings(args)
    from uqkernels.baselines import catalogue
    from uqkernels.serving import app, listening, ray_serve

    catalogue.select(settings.methods)  # a wrong name is reported before the model loads
    with _listen(args.host, args.port) as listener:  # before the model loads, so that a taken port is told at once
        port = listener.getsockname()[1]
        _announce(args, port)
        if not args.ray:
            listening.serve(app.create_app(_common.load_model(args), settings), listener, args.drain)
            return
    with _ray.connected(args.ray) as ray:
        ray_serve.run(settings, args.host, port, args.copies, _ray.resources(ray, args.copies, args.device), args.drain)
