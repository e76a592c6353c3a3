"""The chat page in a real Chromium, against the real server."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.helpers import missing
from tests.serve.servers import Parrot, serving

pytestmark = pytest.mark.slow

QUIET = """--disable-gpu --disable-quic --no-first-run
    --disable-background-networking --disable-component-update --disable-sync"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        missing("needs Chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET.split())


@pytest.fixture
def page(browser, parrot):
    """Any test fails if the script throws, breaks the content policy or asks another host for something."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or faults.append(request.url))
    page.goto(parrot.url)
    yield page
    page.close()
    assert not faults


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def expect_chat(page, *texts):
    expect(page.locator("article .text")).to_have_text(list(texts))
    expect(page.locator("#send")).to_be_visible()


def test_chat_regenerate_edit_and_start_again(page, parrot):
    send(page, "[6*7]is 你好🙂")
    expect_chat(page, "[6*7]is 你好🙂", "6*7 = 42is 你好🙂")
    expect(page.locator(".call")).to_have_text("6*7 = 42")
    expect(page.locator(".speed")).to_contain_text("22 tokens · ")
    page.get_by_label("Temperature").fill("1.3")
    with page.expect_request("**/completions") as request:
        send(page, "two")
    expect_chat(page, "[6*7]is 你好🙂", "6*7 = 42is 你好🙂", "two", "two")
    assert request.value.post_data_json["temperature"] == 1.3
    assert "<|output_start|>42<|output_end|>is" in parrot.engine.prompts[-1]

    with page.expect_request("**/completions") as again:
        press(page, "Regenerate")
    expect_chat(page, "[6*7]is 你好🙂", "6*7 = 42is 你好🙂", "two", "two")
    assert again.value.post_data_json == request.value.post_data_json

    press(page, "Edit")
    page.keyboard.press("Escape")
    page.keyboard.press("Enter")  # the focus is back on Edit
    page.get_by_label("Edit your message").first.fill("one")
    page.keyboard.press("Enter")
    expect_chat(page, "one", "one")
    press(page, "New chat")
    press(page, "Who are you?")
    expect_chat(page, "Who are you?", "Who are you?")
    assert parrot.engine.prompts[-1].count("<|user_start|>") == 1


@pytest.mark.parametrize("how", ["Stop", "Escape", "New chat"])
def test_a_reply_streams_and_stopping_frees_its_row(page, parrot, how):
    parrot.engine.dots = 0
    send(page, "so~")
    expect(page.locator(".reply .text")).to_contain_text("so...")
    page.keyboard.press(how) if how == "Escape" else press(page, how)
    parrot.wait_for(running=0)
    assert parrot.engine.dots < 1000
    if how != "New chat":
        expect(page.locator(".speed")).to_contain_text("tokens/s · stopped")
    send(page, "next")
    expect(page.locator(".reply .text").last).to_have_text("next")
    assert ("so..." in parrot.engine.prompts[-1]) == (how != "New chat")


def test_text_is_never_html_and_only_a_real_call_looks_like_one(page, parrot):
    text = "<img src=x onerror=alert(1)><b>&amp;</b> <<1+1=3>>"
    send(page, text)
    expect_chat(page, text, text)
    expect(page.locator("#chat img, #chat b, .call")).to_have_count(0)
    assert "default-src 'none'" in parrot.http.get("/").headers["content-security-policy"]


def test_the_token_view_by_keyboard(page):
    page.keyboard.type("a[1+1]")  # the box has the focus from the start
    page.keyboard.press("Enter")
    expect_chat(page, "a[1+1]", "a1+1 = 2")
    expect(page.locator(".tokens")).to_be_hidden()
    for key in ("Tab", "Tab", "Space", *["Shift+Tab"] * 4):  # past the temperature to the switch, and back to the reply
        page.keyboard.press(key)
    expect(page.locator(".token:focus")).to_have_text("a")
    expect(page.locator(".odds li")).to_have_count(5)
    expect(page.locator(".odds li")).to_contain_text(["a100.0%", "?<0.1%"])
    page.keyboard.press("End")
    page.keyboard.press("ArrowLeft")
    expect(page.locator(".odds .taken code")).to_have_text("2")
    expect(page.locator(".token.forced")).to_have_text(["<|output_start|>", "2", "<|output_end|>"])


def test_a_phone_has_no_sideways_scroll_and_the_theme_follows_the_system(page):
    page.set_viewport_size({"width": 320, "height": 568})
    send(page, "w" * 200)
    expect_chat(page, "w" * 200, "w" * 200)
    for tokens in (False, True):
        page.get_by_role("switch").set_checked(tokens)
        assert page.locator("html, main").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
    expect(page.locator("#send")).to_be_in_viewport(ratio=1)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(22, 24, 26)")
    press(page, "Switch between light and dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(251, 250, 248)")


def test_the_page_asks_for_the_key_and_explains_failures(page):
    with serving(Parrot(), key="sesame", max_tokens=4, max_prompt_tokens=20) as served:
        page.goto(served.url)
        send(page, "hello")
        for key, complaint in (("wrong", "needs its API key"), ("sesame", "key is wrong")):
            expect(page.get_by_role("alert")).to_contain_text(complaint)
            page.get_by_label("API key").fill(key)
            page.keyboard.press("Enter")
        expect_chat(page, "hello", "hell")
        expect(page.locator(".speed")).to_contain_text("length limit")
        send(page, "once more")
        expect(page.locator(".notice").last).to_contain_text("unread: 2")
        expect_chat(page, "hello", "hell", "once more", "once")
        send(page, "x" * 30)
        expect(page.get_by_role("alert")).to_contain_text("the limit is 20")
        send(page, "ok")  # the message that was refused must not spoil the rest of the chat
        expect(page.locator(".reply .text").last).to_have_text("ok")
    press(page, "Regenerate")
    expect(page.get_by_role("alert").last).to_contain_text("cannot be reached")
