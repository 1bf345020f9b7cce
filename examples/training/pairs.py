"""Question and answer pairs for the example adapters, made from templates and a seed."""

import json
import random
import re

Pair = tuple[str, str]

TABLES = {
    "users": ["age", "score", "logins"],
    "orders": ["total", "quantity", "discount"],
    "products": ["price", "stock", "weight"],
    "employees": ["salary", "age", "bonus"],
    "books": ["pages", "price", "rating"],
    "flights": ["duration", "distance", "delay"],
    "students": ["grade", "age", "credits"],
    "movies": ["rating", "budget", "year"],
    "customers": ["balance", "age", "visits"],
    "cars": ["mileage", "price", "speed"],
    "invoices": ["amount", "tax", "fee"],
    "songs": ["length", "plays", "likes"],
}
NAMES = [
    "Alice", "Bruno", "Chen", "Dana", "Elif", "Farid", "Grace", "Hiro", "Ines", "Jonas", "Kofi",
    "Lena", "Maria", "Noah", "Olga", "Priya", "Quinn", "Ravi", "Sofia", "Tom", "Uma", "Victor",
    "Wendy", "Yusuf", "Zoe", "Peter", "Anna", "Omar", "Lucy", "Ivan",
]  # fmt: skip
CITIES = [
    "Paris", "Lagos", "Tokyo", "Lima", "Oslo", "Cairo", "Delhi", "Berlin", "Toronto", "Madrid",
    "Seoul", "Nairobi", "Boston", "Rome", "Sydney", "Dublin", "Vienna", "Chicago", "Prague",
    "Athens",
]  # fmt: skip
JOBS = [
    "nurse", "teacher", "pilot", "baker", "lawyer", "farmer", "doctor", "chef", "plumber",
    "designer", "writer", "dentist", "programmer", "painter", "mechanic", "scientist",
]  # fmt: skip
THINGS = [
    "the sun", "the moon", "a computer", "a volcano", "a library", "gravity", "a rainbow",
    "a bicycle", "the ocean", "a cat", "a dog", "music", "coffee", "a map", "rain", "a forest",
    "electricity", "a piano", "bread", "the internet", "a star", "a river", "money", "a garden",
    "chess", "a desert", "sleep", "a bridge", "tea", "a database",
]  # fmt: skip
SKILLS = [
    "cook rice", "learn to swim", "save money", "sleep better", "write a letter", "make friends",
    "plant a tree", "stay healthy", "make tea", "learn a language", "fix a bug", "clean my room",
]  # fmt: skip
COUNTRIES = [
    "France", "Japan", "Italy", "Egypt", "Peru", "Canada", "Spain", "India", "Kenya", "Norway",
]  # fmt: skip
PIRATE_WORDS = {
    "you": "ye",
    "your": "yer",
    "is": "be",
    "are": "be",
    "my": "me",
    "the": "th'",
    "of": "o'",
    "and": "an'",
    "for": "fer",
    "to": "t'",
}


def sql(draw: random.Random) -> Pair:
    table = draw.choice(list(TABLES))
    column, number, city = draw.choice(TABLES[table]), draw.randint(2, 500), draw.choice(CITIES)
    words, sign = draw.choice([("over", ">"), ("above", ">"), ("under", "<"), ("below", "<")])
    word, function = draw.choice(
        [("average", "AVG"), ("highest", "MAX"), ("lowest", "MIN"), ("total", "SUM")]
    )
    show, top = draw.choice(["Show", "List", "Find", "Get"]), draw.randint(2, 20)
    where, rows = f"WHERE {column} {sign} {number}", f"SELECT * FROM {table}"
    count = f"SELECT COUNT(*) FROM {table}"
    return draw.choice(
        [
            (f"{show} all {table}.", f"{rows};"),
            (f"How many {table} are there?", f"{count};"),
            (f"{show} {table} with {column} {words} {number}.", f"{rows} {where};"),
            (f"How many {table} have {column} {words} {number}?", f"{count} {where};"),
            (f"{show} the {table} from {city}.", f"{rows} WHERE city = '{city}';"),
            (f"How many {table} are in {city}?", f"{count} WHERE city = '{city}';"),
            (
                f"What is the {word} {column} of {table}?",
                f"SELECT {function}({column}) FROM {table};",
            ),
            (
                f"{show} the top {top} {table} by {column}.",
                f"{rows} ORDER BY {column} DESC LIMIT {top};",
            ),
        ]
    )


def extraction(draw: random.Random) -> Pair:
    person = {
        "name": draw.choice(NAMES),
        "age": draw.randint(18, 80),
        "job": draw.choice(JOBS),
        "city": draw.choice(CITIES),
    }
    sentence = draw.choice(
        [
            "{name} is a {age}-year-old {job} from {city}.",
            "{name}, {age}, works as a {job} in {city}.",
            "I met {name} in {city}, a {job} aged {age}.",
            "My name is {name}. I am {age} and I live in {city}.",
            "{name} lives in {city} and is a {job}.",
            "Our {job} {name} just turned {age}.",
            "In {city} there is a {job} called {name}, who is {age} years old.",
        ]
    )
    found = {key: value if f"{{{key}}}" in sentence else None for key, value in person.items()}
    return sentence.format(**person), json.dumps(found)


def everyday_questions() -> list[str]:
    return [
        *(f"What is {thing}?" for thing in THINGS),
        *(f"Tell me about {thing}." for thing in THINGS),
        *(f"How do I {skill}?" for skill in SKILLS),
        *(f"What is the capital of {country}?" for country in COUNTRIES),
        *("Hello!", "Who are you?", "How are you today?", "Can you help me?"),
    ]


def as_pirate(answer: str) -> str:
    """The answer's first sentence, as a pirate would say it."""
    sentence = re.split(r"(?<=[.!?:])\s", answer.strip())[0].rstrip(".!?:, ")
    sentence = re.sub(r"\w+", lambda word: PIRATE_WORDS.get(word[0].lower(), word[0]), sentence)
    sentence = re.sub(r"(?<=\w{3})ing\b", "in'", sentence)
    return f"Arr, matey! {sentence[0].upper()}{sentence[1:]}. Yo ho ho!"
