"""The chat page in a real Chromium, against the real server."""

import shutil
import threading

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
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("key is wrong")
        send(page, "hello")
        expect(page.locator(".unsent")).to_contain_text("key is needed")
        page.get_by_label("API key").fill("sesame")
        page.keyboard.press("Enter")
        expect_chat(page, "hello", "hell")
        expect(page.locator(".speed")).to_contain_text("length limit")
        send(page, "once more")
        expect(page.locator(".reply .notice").last).to_contain_text("unread: 2")
        expect_chat(page, "hello", "hell", "once more", "once")
        send(page, "x" * 30)
        expect(page.get_by_role("alert")).to_contain_text("the limit is 20")
        expect(page.locator("#message")).to_have_value("x" * 30)
        expect_chat(page, "hello", "hell", "once more", "once")
        send(page, "ok")  # the message that was refused must not spoil the rest of the chat
        expect(page.locator(".reply .text").last).to_have_text("ok")
    press(page, "Regenerate")
    expect(page.get_by_role("alert").last).to_contain_text("cannot be reached")
    expect(page.locator(".reply .text").last).to_have_text("ok")  # the old reply is back


def test_a_reload_keeps_the_chat_the_settings_the_draft_and_earlier_chats(page):
    send(page, "first")
    expect_chat(page, "first", "first")
    press(page, "New chat")
    send(page, "[6*7]")
    expect_chat(page, "[6*7]", "6*7 = 42")
    page.get_by_label("Temperature").fill("2")
    page.get_by_role("switch").check()
    page.locator("#message").fill("a draft")
    press(page, "Chats")
    expect(page.locator("#chats .title")).to_have_text(["[6*7]", "first"])
    page.reload()
    expect_chat(page, "[6*7]", "6*7 = 42")
    expect(page.locator("#message")).to_have_value("a draft")
    expect(page.locator(".token.forced").first).to_be_visible()
    press(page, "Chats")
    press(page, "first")
    expect_chat(page, "first", "first")

    page.goto(page.url + "health")
    page.go_back()
    expect_chat(page, "first", "first")
    expect(page.locator("output")).to_have_text("2.0")
    with page.expect_request("**/completions") as request:
        send(page, "    indented\n      code")
    assert request.value.post_data_json["temperature"] == 2
    assert request.value.post_data_json["messages"][-1]["content"] == "    indented\n      code"
    page.on("dialog", lambda dialog: dialog.accept())
    press(page, "Chats")
    press(page, "Delete")
    expect(page.locator("#chats .title")).to_have_text(["[6*7]"])


def test_double_clicks_act_once(page, parrot):
    page.locator("#message").fill("so~")
    page.locator("#send").dblclick()
    expect(page.locator(".reply .text")).to_contain_text("so..........")
    page.locator("#message").fill("a draft")
    page.locator("#stop").dblclick(delay=60)
    expect(page.locator(".speed")).to_contain_text("stopped")
    expect(page.locator("#message")).to_have_value("a draft")
    expect(page.locator(".question")).to_have_count(1)


def test_a_failed_call_is_shown_as_failed(page):
    send(page, "[5/0]The result is 0 [1+1]")
    expect(page.locator(".call")).to_have_text(["5/0 failed", "1+1 = 2"])
    expect(page.locator(".reply .text")).to_contain_text("the model's guess")


def test_an_unsent_message_is_marked_and_can_be_retried_and_an_edit_undone(page, parrot):
    page.route("**/completions", lambda route: route.abort(), times=1)
    send(page, "A")
    expect(page.get_by_role("alert")).to_contain_text("Not sent. The server cannot be reached")
    send(page, "B")
    expect_chat(page, "A", "B", "B")
    press(page, "Retry")
    expect_chat(page, "B", "B", "A", "A")
    assert parrot.engine.prompts[-1].count("<|user_start|>") == 2
    press(page, "Edit")
    page.get_by_label("Edit your message").first.fill("C")
    page.keyboard.press("Enter")
    expect_chat(page, "C", "C")
    press(page, "Undo")
    expect_chat(page, "B", "B", "A", "A")


def test_on_a_phone_an_early_tokens_rivals_appear_in_view(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.get_by_role("switch").check()
    send(page, "some words " * 40)
    expect(page.locator(".speed")).to_contain_text("440 tokens")
    page.locator(".token").nth(3).click()
    expect(page.locator(".odds")).to_be_in_viewport(ratio=0.99)
    expect(page.locator(".token.selected")).to_be_in_viewport()


def test_a_server_that_hangs_in_mid_reply_is_reported(page):
    engine, released = Parrot(), threading.Event()
    forward = engine.model.forward
    engine.model.forward = lambda *inputs: (engine.dots < 3 or released.wait(120)) and forward(*inputs)
    page.clock.install()
    with serving(engine) as served:
        page.goto(served.url)
        send(page, "~")
        expect(page.locator(".reply .text")).to_have_text("...")
        page.clock.fast_forward(16_000)
        expect(page.locator(".reply .notice")).to_contain_text("busy or stuck")
        page.clock.fast_forward(45_000)
        expect(page.get_by_role("alert")).to_contain_text("sent nothing for 60 seconds")
        expect_chat(page, "~", "...")
        released.set()


MARKDOWN = """# Title
Some **bold**, *slanted* and `a*b*c`; 2*3*4, 2 * 3 * 4 and snake_case_name.

1. one
   - inner
2. two

```python
  if a < b: **x**
```
> quoted

| a | b |
|---|---|
| 1 | 2 |

[good](https://example.com/a_(b)) [bad](javascript:alert(1)) ![picture](https://example.com/p.png)"""


def test_markdown(page):
    page.evaluate(
        """async (text) => {
            const { markdown } = await import("/markdown.js");
            document.querySelector("#chat").append(...markdown(text, (plain) => [plain]));
        }""",
        MARKDOWN,
    )
    wanted = {
        "h3": ["Title"],
        "strong": ["bold"],
        "em": ["slanted"],
        "p code": ["a*b*c"],
        "ol > li": ["oneinner", "two"],
    }
    wanted |= {"li li": ["inner"], "pre": ["  if a < b: **x**"], "blockquote": ["quoted"], "td": ["1", "2"], "img": []}
    for selector, texts in (wanted | {"a": ["good", "picture"]}).items():
        assert page.locator(f"#chat {selector}").all_text_contents() == texts
    send(page, "**so** [6*7]")
    expect(page.locator(".reply .text :is(strong, .call)")).to_have_text(["so", "6*7 = 42"])
