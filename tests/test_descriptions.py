"""Other people's files of descriptions and templates."""

import json
from pathlib import Path

import pytest
from helpers import make_trainer

from vlprompt import UserError
from vlprompt.classes import Classes
from vlprompt.data.descriptions import match_keys, read_descriptions
from vlprompt.data.sentences import class_sentences, named_templates, read_templates, template_settings

# A benchmark's name for a class, and a published file's.
PUBLISHED = {
    "2012 Acura RL Sedan": "Acura RL Sedan 2012",
    "2012 Ram C/V Cargo Van Minivan": "Ram CV Cargo Van Minivan 2012",
    "2007 Dodge Durango SUV": "Dodge Durango SUV 2007",
    "2012 Dodge Durango SUV": "Dodge Durango SUV 2012",
    "car_side": "side of a car",
    "face": "off-center face",
    "cougar_face": "face of a cougar cat",
    "snoopy": "snoopy (cartoon beagle)",
    "globe-flower": "globe flower",
    "ball moss": "air plant",
    "lotus": "lotus lotus",
    "Handstand_Pushups": "Hand Stand Pushups",
    "Sea or Lake": "lake or sea",
    "Residential Buildings": "residential buildings or homes or apartments",
    "newt": "eft",
    "indoor apse": "apse (indoor)",
    "east_asia temple": "temple (east asia)",
    "apple_pie": "apple pie",
}


def test_published_spellings_match():
    keys = ["centered face", "background", *reversed(PUBLISHED.values())]
    assert match_keys(list(PUBLISHED), keys) == PUBLISHED
    assert [match_keys([name], keys)[name] for name in PUBLISHED] == list(PUBLISHED.values())


@pytest.mark.parametrize(
    ("names", "keys"),
    [
        (["house cat"], ["cat house"]),
        (["C++", "C#"], ["C"]),
        (["A-", "-1"], ["A", "1"]),
        (["1.5", "1-10", "1 10", "1/2"], ["15", "110", "12"]),
        (["2012 Audi S4 Sedan"], ["Audi S4 Sedan 2007"]),
        (["737-200"], ["737-300", "Boeing 737"]),
        (["crane"], ["crane (bird)", "crane (machine)"]),
        (["cat"], ["Cat", "CAT"]),
        (["hot dog"], ["hotdog", "hot-dog"]),
        (["black bird", "black-bird"], ["blackbird"]),
    ],
)
def test_no_match_is_guessed(names, keys):
    assert match_keys(names, keys) == {}


def test_a_key_that_is_a_class_serves_no_other():
    assert match_keys(["black bird", "blackbird", "newt", "eft"], ["blackbird", "eft"]) == {
        "blackbird": "blackbird",
        "eft": "eft",
    }


def test_what_is_unmatched_is_shown_beside_the_unused_keys():
    Path("d.json").write_text(json.dumps({"cat": ["fur"], "hound": ["a nose"]}))
    with pytest.raises(UserError, match=r"1 classes: dog\. Its unused keys are: hound\."):
        read_descriptions(Path("d.json"), ["cat", "dog"])


def test_a_class_with_an_empty_list_is_scored_by_its_name(tiny, capsys):
    Path("food.json").write_text(json.dumps({"french fries": [], "pho": ["noodles"]}))
    settings = make_trainer("ZeroshotCLIP", tiny, DESCRIPTIONS_FILE="food.json").settings
    assert class_sentences(Classes(("french_fries", "pho")), settings) == [
        ["french fries."],
        ["pho, which has noodles."],
    ]
    assert "empty list for french_fries" in capsys.readouterr().err
    with pytest.raises(UserError, match="only empty lists"):
        class_sentences(Classes(("french_fries",)), settings)


@pytest.mark.parametrize("placeholder", ["{c}", "{0}", "{label}", "{ }", "{{name}}", "%s", "[CLASS]", "<class name>"])
def test_another_placeholder_gets_the_mended_template(placeholder):
    template, advice = f"a photo of a {placeholder}.", r"Write 'a photo of a \{\}\.'"
    assert template_settings(template) == {"TEMPLATES": template}
    with pytest.raises(UserError, match=advice):
        named_templates(template, Classes(("cat",)))
    for lines in ([template], ["Title", template, "a {}"], ["a {}", template]):
        Path("t.txt").write_text("\n".join(lines))
        with pytest.raises(UserError, match=rf"in t\.txt.*{advice}"):
            read_templates(Path("t.txt"))
