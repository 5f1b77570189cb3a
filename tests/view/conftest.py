import pytest
from playwright.sync_api import expect

import uqkernels as uq
from tests.serving.servers import photo
from tests.support import browser as browsers
from tests.support import tiny
from uqkernels.hf.models.loading import load

TEXT = 'A cat sees 2 owls by a sign that says "GO".'


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tiny.save_llava(tmp_path_factory.mktemp("viewed"))


@pytest.fixture(scope="session")
def loaded(folder):
    return load(folder, device="cpu")


@pytest.fixture(scope="session")
def answer(loaded):
    """To one square photo, which is 4 x 4 tokens."""
    inputs, ids = loaded.prompts([[photo()]], ["What?"]), loaded.answer_ids("What?", TEXT)
    return uq.score(loaded.model, inputs, [ids], processor=loaded.processor, claims=True)[0]


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    if getattr(browsers, request.param.upper()) is None:
        pytest.skip(f"there is no {request.param} on the PATH")
    expect.set_options(timeout=60_000)
    with getattr(browsers, request.param)() as running:
        yield running


@pytest.fixture
def page(browser):
    """A tab. Its `problems` are errors and breaches of the policy, and `fetched` the addresses that it asked for."""
    with browser.new_context(viewport={"width": 1100, "height": 800}) as context:
        tab = context.new_page()
        tab.problems, tab.fetched = [], []
        tab.on("pageerror", lambda error: tab.problems.append(str(error)))
        tab.on("console", lambda message: message.type == "error" and tab.problems.append(message.text))
        tab.on("request", lambda request: tab.fetched.append(request.url))
        yield tab


def looking_at(token, count=16):
    return [float(index == token) for index in range(count)]
