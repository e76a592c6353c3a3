"""Replies that a person would mark right and wrong. The tables are model-labelled."""

import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanochat.ingest.messages import ask
from nanochat.tasks import marking
from nanochat.tasks.marking import field_scores, is_right
from tests.helpers import shared

RIGHT = [
    ("#### $12.50", "12.5"),
    ("It is 12.5.", "Half of 25.\n#### $12.50"),
    ("3 bags of 400 make 1,200", "1200"),
    ("#### 7 for 3 bags", "7"),
    ("I owe -$5", "−5.0"),
    ("see 10-3", "3"),
    ("1/2", ".5"),
    ("0.0000001", "1e-07"),
    ("about 40 percent", "40%"),
    (" new  York.", "New York"),
    ("Think.\n#### Paris", "Paris"),
    ("9" * 5000, "9" * 5000),
    (r"\boxed{2\frac{1}{2}}", "2.5"),
    ("It takes -2 1/2 turns", "-2.5"),
    ("#### Step 1\nThe answer is 42", "42"),
    ("#### 1. Add them\n3 + 4 is 7\n#### 7\nThat took 2 steps.", "#### Step 1\nAdd.\n#### 7"),
    ("#### Roses are red\nViolets are blue", "Roses are red\nViolets are blue"),
    (r"As $x^2 = 4$, it is $\sqrt{4} = 2$.", "2"),
    (r"$\sqrt{9}$ pens at $5 cost $15.", "15"),
    (r"\boxed{25 \text{ cm}^2}", "25"),
    (r"It is $90^\circ$.", "$ 90 $"),
    ("6*7=42", "42"),
    ("So 84 - 63 = 21 melons were not ripe.", "21"),
    ("Five more than twice 9 is 18 + 5 = 23.", "23"),
]
WRONG = [
    ("12 or 13", "12"),
    ("#### 17\n#### 18", "18"),
    ("-5", "5"),
    ("3/4", "4"),
    ("1,200", "200"),
    ("12.51", "12.5"),
    ("123", "1,2,3"),
    ("Not Paris", "Paris"),
    ("", "0"),
    *((f"The answer is {each}", "2") for each in (r"$\sqrt{2}$", "$x^2$", "√2", "2π", r"\(\frac{\pi}{2}\)", "2½")),
    *((each, "2") for each in (r"$\sqrt{3} + 2$", r"$$ x + 2 $$", r"#### 2^{10}", r"\boxed{2x}", "9 cm^2", "sqrt(2)")),
    (r"\boxed{2\frac{1}{2}}", "10.5"),
    ("2 1/2", "0.5"),
    ("#### Step 1\nThe answer is 42", "1"),
    ("#### **1. Add**\nThe answer is 42", "1"),
    ("", "."),
    ("9007199254740993", "9007199254740992"),
]
CAPITAL, MOOD = "What is the capital of France?", "Is this review positive, negative or neutral? I loved it."
# A question, its answer, right replies and wrong ones, with a bar between them.
TABLE = [
    *(
        (
            question,
            "Paris",
            'The capital of France is Paris.|Paris is the capital of France.|It\'s Paris!|paris|"Paris"|Answer: Paris'
            "|It is Paris, not Lyon.|Not Lyon, but Paris.|It isn't Lyon. It is Paris.|I think it is Paris."
            "|Sure! The capital of France is **Paris**.|It is Paris. It lies on the Seine, and has many museums."
            "|Paris, of course.|Paris, a city on the Seine.|Paris (on the Seine)|The capital is:\n\nParis"
            "|It is Paris, which is larger than Lyon or Nice.|Lyon is large. But the answer is Paris."
            "|Based on the text, the capital is Paris.|Paris rather than Lyon.|The capital is the city of Paris.",
            "Not Paris, but Lyon|Lyon, not Paris.|It isn’t Paris.|Paris is not the capital.|It is never Paris."
            "|Paris or Lyon|Lyon or Paris|Either Paris or Lyon.|Paris, Lyon, Nice|Lyon, Nice, Paris|Paris Lyon Nice"
            "|Paris and Lyon|Paris/Lyon|Paris; Lyon|Paris. Lyon. Nice.|- Paris\n- Lyon|1. Paris\n2. Lyon"
            "|It is Paris. It is Lyon.|It could be Paris.|Maybe Paris, maybe Lyon.|Is it Paris?|Paris. No, Lyon."
            "|Paris. Or Lyon.|I don't know if it is Paris.|The capital of France is Lyon. Paris is a big city."
            "|The capital is Lyon, which is south of Paris.|Lyon is south of Paris.|Lyon is larger than Paris."
            "|Parisian|Paris Hilton|A comparison|Anything but Paris.|Lyon instead of Paris|Paris is wrong.|Lyon|",
        )
        for question in (CAPITAL, "")
    ),
    (
        CAPITAL,
        "Paris",
        "Paris, France|Paris is France's capital.|France is in Europe. The capital of France is Paris."
        "|What is the capital of France? It is Paris.|The French capital is Paris."
        "|Hello! The capital of France is Paris. How can I help?",
        "Paris. Also Lyon.|Paris, Texas|Paris is lovely. The capital of France is Lyon."
        "|Paris, however, is not the capital.",
    ),
    (
        CAPITAL,
        "The capital of France is Paris.",
        "Paris|Paris is the capital.",
        "France|The capital of France is Lyon.",
    ),
    ("Which city has a minster?", "York", "It is York.", "New York|It is New York.|Yorkshire|York-on-Sea"),
    ("Who wrote Emma?", "Austen", "Jane Austen|Emma was written by Jane Austen.|Austen wrote it.", "Austen or Eliot"),
    ("Who wrote Emma?", "Jane Austen", "It was written by Jane Austen in 1815.", "Jane|Jane Eyre"),
    ("Which is the largest ocean?", "the Pacific", "Pacific|The Pacific Ocean is the largest.", "The South Pacific"),
    ("Which country?", "Trinidad and Tobago", "It is Trinidad and Tobago.", "Trinidad|Trinidad and Tobago, Cuba"),
    ("Which language?", "C++", "It is C++.", "C|It is C#."),
    ("What are diamonds made of?", "carbon", "Diamonds are made of carbon.", "carbon dioxide|hydrocarbon|non-carbon"),
    (
        "Which is larger, Mars or Jupiter?",
        "Jupiter",
        "Jupiter is larger than Mars.|The larger one is Jupiter.",
        "Mars is larger than Jupiter.|Which is larger, Mars or Jupiter?|Mars or Jupiter|Mars and Jupiter",
    ),
    *(
        (
            MOOD,
            label,
            "Positive.|The review is positive.|Sentiment: positive|It is positive, not negative."
            "|The review is positive because the writer loved it.|It is very positive.",
            "It is not positive.|Positive, negative, neutral|positive negative|It is positive and negative."
            "|It is neither positive nor negative.|It is negative, although it sounds positive.|non-positive|" + MOOD,
        )
        for label in ("positive", "Positive")
    ),
    ("Where did they meet? Tom met Ann in Rome.", "Rome", "They met in Rome.|In Rome.", "Tom, Ann, Rome"),
    ("Mend it: She are happy.", "She is happy.", "she is happy|Here it is: She is happy.", "happy|She are happy."),
    (
        "Is the Sun a star?",
        "yes",
        "Yes, it is.|Yes it is.|The answer is yes.|Yes, there is no doubt.|True|Yes, it is not a planet.",
        "No.|Yes and no.|Yes or no|Yes. No.|yes no|Yes/No|Maybe yes.|Not true.|Yesterday|I cannot say yes.",
    ),
    ("Is a whale a fish?", "no", "No, a whale is a mammal.|No it isn't.|False.", "Yes|No one knows.|I have no idea."),
    (
        ask("Which planet is the largest?", ["Mars", "Jupiter", "Venus"]),
        "B",
        "b|(B)|B) Jupiter|B. Jupiter|Jupiter (B)|The answer is B.|**B**|I think B.|B, not A.|A good guess is B."
        "|A is wrong. B is right.|Jupiter|The largest is Jupiter.|b)|b. Jupiter",
        "A|A or B|A, B, C|B and C|A B C|Not B|B is incorrect.|The answer is A, not B.|Because|Mars|Mars or Jupiter"
        "|A) Mars\nB) Jupiter\nC) Venus|Maybe B|Jupiter (A)|a) Mars\nB) Jupiter",
    ),
    (
        "What is 6 times 7?",
        "42",
        "6 times 7 is 42.|It is 42, not 41.|Not 41, but 42.|The answer is 42. That took 2 steps.|42 (6 x 7)|42.0"
        "|It is 42, because 7 sixes make it.|42 is the product of 6 and 7.|Forty-two|6 x 7 = 42\n42"
        "|The answer is 6 * 7 = 42.|It is 42. Do you want 1 more?|42 apples|#### 6*7=42|6 times 7 = 42, isn't it?",
        "Not 42|It is not 42, it is 41.|41 or 42|42 or 43|40, 41, 42|40 41 42|41\n42|Between 40 and 42.|More than 42"
        "|#### 42 or 43|The answer is 42 or 43.|Is it 42?|420|4.2|42 million|41 pens or 42 pens|It could be 42."
        r"|\boxed{41} or \boxed{42}|\boxed{41, 42}|The answer is 41. 42 is too large.|-42",
    ),
    ("What is 2 plus 2?", "4", "2 plus 2 is four.|Four. That is one of the easiest.", "2 plus 2 is five.|Minus four"),
    ("What is 12 times 12?", "144", "One hundred and forty-four", "Forty-four|One hundred and four"),
    ("What is 11 times 4?", "44", "Forty-four", "One hundred forty-four"),
    ("What is 3 less 8?", "-5", "Minus 5|It is negative five.", "Ten minus five"),
    ("How many oceans are there?", "5", "Five. The largest one is the Pacific.", "One"),
    ("Which postcode?", "02134", "The postcode is 02134.", "2134"),
    ("What do bees make?", "honey", "Bees produce honey.|Bees typically make honey.", "Bees make wax honey|Wax honey"),
    ("What is 84 divided by 2?", "42", "84/2 = 42", "84/2"),
    ("How many legs has a spider?", "8", "Eight.|A spider has eight legs.", "Six or eight|Eighteen|Twenty-eight"),
    ("How many legs has a spider?", "8 legs", "8|It has eight legs.", "6 legs"),
    ("Pens are $5. What do 3 cost?", "$15", "It costs $15 for 3 pens.|15 dollars", "It costs $5 for 3 pens."),
    ("Which is larger, 7 or 9?", "9", "9 is larger than 7.", "7 is larger than 9.|7 or 9"),
    ("How many legs has a spider?", "A spider has eight legs.", "8|Eight legs.", "Six"),
    ("When did the war end?", "1945", "The war ended in 1945. It lasted 6 years.|On May 8, 1945.", "1944\n1945"),
    ("In which year was the landing?", "1969", "It was on July 20, 1969, during Apollo 11.", "1968 or 1969"),
    ("Which organ pumps blood?", "heart", "The heart is the main organ.", "The liver is the heart of that organ."),
    ("Who discovered it?", "Ann Lee", "The discovery is by Ann Lee. Lee discovered it.", "Lee"),
    ("When does water boil?", "100", "Water boils at 100°C (212°F).", "Water boils at 90°C (not 100°C)."),
    ("What colour is the sky?", "blue", "The sky appears blue.|It's usually blue; see?|Blue 😊", "blue-green"),
    ("How far?", "5 km", "5|5km|It is 5.0 kilometres.|5 kilometers away", "5 miles|5 m|15 km|5 kg"),
    ("How many live there?", "2.5 million", "2,500,000|About 2.5 million people.", "2.5|2.5 billion"),
    ("When does it start?", "3 pm", "It starts at 3 PM.", "3 am|13 pm"),
    ("When?", "2024-03-05", "It was on 2024-03-05.", "2024-03-06|2024-03-05 or 2024-03-06"),
    (
        "",
        '{"who": "Tom", "hour": 9, "late": true}',
        '{"late":true,"hour":9.0,"who":"Tom"}|```json\n{\n  "who": "Tom",\n  "hour": 9,\n  "late": true\n}\n```'
        '|Here it is: {"who": "Tom", "hour": 9, "late": true}|<think>{}</think>{"who": "Tom", "hour": 9, "late": true}'
        '|Sure.\n```\n{"who": "Tom", "hour": 9, "late": true}\n```\nAnything else?',
        '{"WHO": "Tom", "hour": 9, "late": true}|{"who": "tom", "hour": 9, "late": true}|{"who": "Tom", "hour": 9}'
        '|{"who": "Tom", "hour": "9", "late": true}|{"who": "Tom", "hour": 9, "late": 1}|{"who": "Tom", "hour": 9, '
        '|{"who": "Tom", "hour": 9, "late": true, "more": 1}|{"who": "Tom", "hour": 9, "late": true}.'
        '|{"who": "Tom", "hour": 8, "hour": 9, "late": true}|[{"who": "Tom", "hour": 9, "late": true}]'
        '|{"who": "Tom", "hour": 9, "late": true}\n{"who": "Ann", "hour": 9, "late": true}'
        "|{'who': 'Tom', 'hour': 9, 'late': True}|" + "[" * 100_000,
    ),
    ("", '["a", 1]', '[ "a",1 ]', '[1, "a"]|["a", true]|["a"]'),
]
FORMULAS = [
    (
        "",
        r"\frac{\sqrt{2}}{2}",
        r"\boxed{\frac{1}{\sqrt{2}}}|It is $\sqrt{2}/2$.|sqrt(2)/2|√2/2",
        r"2|\boxed{\sqrt{2}}",
    ),
    (
        "",
        "x^2 + 2x + 1",
        r"(x+1)^2|The answer is $1 + 2x + x^2$.|\boxed{x**2 + 2*x + 1}|It expands to x² + 2x + 1.",
        r"(x-1)^2|y^2 + 2y + 1|x^2 or (x+1)^2|It is not (x+1)^2.|\boxed{x^2}, \boxed{(x+1)^2}|1",
    ),
    ("", r"2\pi", r"2π|\boxed{\pi \cdot 2}", r"2|\pi"),
    ("", r"\{1, 2\}", r"\boxed{\{2, 1\}}", r"\boxed{\{1, 2, 3\}}"),
    ("", "x = 3", r"3|So x = 3.|\boxed{3}", "x = 4"),
    ("", "1024", r"\boxed{2^{10}}", r"\boxed{2^{11}}"),
    ("What is 2 to the power of 10?", "1024", "2^{10} = 1024", r"\boxed{2^{10}}"),
    ("", "1500", r"\boxed{1.5 \times 10^3}", r"\boxed{1.5 \times 10^4}"),
    ("", "0", "0", r"\boxed{10^{-9}}"),
]


def misjudged(table):
    return [
        (answer, reply[:80], verdict)
        for question, answer, right, wrong in table
        for replies, verdict in ((right, True), (wrong, False))
        for reply in replies.split("|")
        if is_right(reply, answer, question) != verdict
    ]


@pytest.fixture(params=["by their text", pytest.param("by math-verify", marks=pytest.mark.slow)])
def formulas(request, monkeypatch):
    """Starting math-verify takes seconds."""
    if request.param == "by their text":
        monkeypatch.setattr(marking, "_same_formula", str.__eq__)


def test_numbers_compare_as_numbers_and_a_reply_has_one_guess(formulas):
    assert [pair for pair in RIGHT if not is_right(*pair)] == []
    assert [pair for pair in WRONG if is_right(*pair)] == []


def test_replies_are_marked_as_a_person_would(formulas):
    assert misjudged(TABLE) == []


@pytest.mark.slow
def test_formulas_are_compared_by_their_value_in_any_thread():
    with ThreadPoolExecutor(4) as pool:
        assert [miss for misses in pool.map(lambda row: misjudged([row]), FORMULAS) for miss in misses] == []


@pytest.mark.slow
def test_a_formula_without_end_is_wrong_and_harms_no_other():
    replies = [r"\boxed{9^{9^{9^9}}}", r"\boxed{\sqrt{12}}", "9**9**9", r"\boxed{\sqrt{3} \cdot 2}"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda reply: is_right(reply, r"2\sqrt{3}"), replies)) == [False, True, False, True]


@pytest.mark.parametrize("answers", ["positive negative neutral", "Paris Lyon Nice", "A B C", "1 2 3", "yes no"])
def test_a_list_of_answers_is_never_right_for_two_of_them(answers):
    question, answers = f"Choose from {', '.join(answers.split())}.", answers.split()
    joints = " |, |. |\n| and | or |; | is | of |: | - |. It is | but | the | (| = | because | than | #### |/"
    random = Random(0)
    for _ in range(500):
        reply = random.choice(["", "It is ", "The answer is ", "#### "])
        for answer in random.sample(answers, len(answers)):
            reply += random.choice([answer, answer.lower()]) + random.choice(joints.split("|"))
        asked = random.choice([question, ""])
        assert sum(is_right(reply, answer, asked) for answer in answers) <= 1, reply


WORDS = "is| or |not |A|1|2.5|six|Paris|####|\\boxed{|answer| than |```|e9|km| because |yes"
PIECES = [*"\0\n .,:?()[]{}\"'$-=/ıİſ٣²", *WORDS.split("|")]


@given(*[st.lists(st.sampled_from(PIECES), max_size=10).map("".join)] * 3)
def test_any_text_can_be_marked_and_an_answer_is_right_for_itself(reply, answer, question):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(marking, "_same_formula", str.__eq__)
        assert is_right(reply, answer, question) in (True, False) and is_right(answer, answer, question)


def test_each_field_has_its_score():
    answer = '{"who": "Tom", "at": {"hour": 9, "room": null}}'
    replies = answer, '{"who": "Tom", "at": {"hour": 8}}', '```json\n{"who": "Tom", "at": 9, "more": 1}\n```', "Tom"
    pairs = [(reply, answer) for reply in replies] + [("7", "7")]
    assert field_scores(pairs) == {"who": 0.75, "at.hour": 0.25, "at.room": 0.25}


@pytest.mark.slow
def test_solutions_that_people_wrote_are_right_without_their_marked_line():
    [path] = shared("data/tasks/openai/gsm8k").rglob("test*.parquet")
    right, records = 0, pyarrow.parquet.read_table(path).to_pylist()
    for record in records:
        working, _, answer = re.sub("<<.*?>>", "", record["answer"]).partition("#### ")
        right += is_right(working, answer, record["question"])
        assert not is_right(working, str(int(answer.replace(",", "")) + 1), record["question"])
    assert right / len(records) > 0.98
