"""The page in Chromium, and the metrics under promtool."""

import subprocess

import pytest
from launching import SCRIPTS, provided, wait_until
from observing import MARKUP, Dashboard, command

pytestmark = pytest.mark.slow

# How many pixels of a canvas have a colour of the page's.
PIXELS = """
const [canvas, name] = [document.querySelector(arguments[0]), arguments[1]];
const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
copy.drawImage(canvas, 0, 0);
const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
const probe = new OffscreenCanvas(1, 1).getContext("2d");
probe.fillStyle = getComputedStyle(document.body).getPropertyValue("--" + name);
probe.fillRect(0, 0, 1, 1);
const wanted = probe.getImageData(0, 0, 1, 1).data;
const isNear = (at) => data[at + 3] > 99 &&
  [0, 1, 2].every((i) => Math.abs(data[at + i] - wanted[i]) < 4);
return data.filter((_, at) => at % 4 == 0 && isNear(at)).length;
"""


@pytest.fixture
def browser(monkeypatch):
    from selenium import webdriver  # Only the slow suites install it.

    monkeypatch.setenv("no_proxy", "*")
    options = webdriver.ChromeOptions()
    options.binary_location = "/usr/bin/chromium"
    for flag in "headless", "no-sandbox", "window-size=1280,1000", "no-proxy-server":
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService("/usr/bin/chromedriver")) as driver:
        yield driver


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return browser.execute_script(script, selector)


def assert_shows_the_kills(browser):
    assert texts(browser, "#job") == [MARKUP]
    assert texts(browser, "#troubles li:has(.failure) pre") == [MARKUP, "first"]
    assert texts(browser, ".tile b")[3] == "2"
    assert set(texts(browser, ".chart h2")) == {
        "step.loss",
        "steps a second",
        "answer",
        "<i>rank</i>",
    }
    assert browser.execute_script("return [window.pwned, document.querySelector('img, i')]") == [
        None,
        None,
    ]
    for colour in "training", "startup", "communication", "bad":
        assert browser.execute_script(PIXELS, "#timeline", colour) > 0, colour
    wait_until(lambda: browser.execute_script(PIXELS, ".chart canvas", "curve"), pause=0.2)
    assert browser.get_log("browser") == []


def test_the_live_page_the_metrics_and_the_report_of_a_run_with_kills(launch, browser, tmp_path):
    job = launch("--nproc=2", "--dashboard=0", f"--job-id={MARKUP}", SCRIPTS / "troubled.py", 0.02)
    board = Dashboard(job)
    browser.get(board.url)
    for kills, last_words in enumerate(["first", MARKUP]):
        team = board.wait_for(
            lambda now, kills=kills: (
                (now["failures"], now["workers"]) == (kills, 2) and now["regroupings"] >= kills
            )
        )
        board.wait_for(lambda now, team=team: (now["step"] or 0) > (team["step"] or 0) + 30)
        (tmp_path / "words").write_text(last_words)
        (tmp_path / "words").rename(tmp_path / "kill")
    wait_until(lambda: texts(browser, ".tile b")[3] == "2", pause=0.2)  # With no reload.
    assert_shows_the_kills(browser)

    metrics = board.get("metrics")[1]
    promtool = [provided("CONVOY_TEST_PROMTOOL"), "check", "metrics"]
    subprocess.run(promtool, input=metrics, text=True, check=True)
    assert subprocess.run(promtool, input=metrics.replace("\\", ""), text=True).returncode != 0
    assert 'name="answer"} 42\n' in metrics

    (tmp_path / "finish").touch()
    job.finish()
    wait_until(lambda: "No answer since" in texts(browser, "#state")[0], pause=0.2)
    browser.get("about:blank")
    browser.get_log("browser")

    command("report", cwd=tmp_path)
    browser.get((tmp_path / "report.html").as_uri())
    assert texts(browser, "#state") == ["Finished"]
    assert_shows_the_kills(browser)
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
