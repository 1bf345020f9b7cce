"""The prompts of speculation.py."""

# The answer is the text again, with few changes.
EDITS = [
    """Fix the spelling mistakes in this text, and change nothing else:

The town libary will be closed on Monday while the heating is repaired. Books that are due on that \
day may be returned on Tuesday without a fine. The reading group, which usualy meets in the main \
hall, will meet at the school across the road. Children's story time is moved to Wednesday at ten, \
and the computers on the first floor can be booked by telephone as before. We are sorry for the \
trouble, and we hope to see you again later in the week.""",
    """Rewrite this query for the year 2024:

SELECT customers.name, customers.city, SUM(orders.total) AS spent FROM customers JOIN orders ON \
orders.customer_id = customers.id WHERE orders.year = 2023 AND orders.status = 'paid' GROUP BY \
customers.name, customers.city HAVING COUNT(orders.id) > 3 ORDER BY spent DESC LIMIT 20;""",
    """Correct the grammar of this paragraph:

Last summer my brother and me walked from the coast to the mountains. The path follow a river for \
the first three days, and then it climbs through a forest of old pines. We carried our own food, \
because there is no shops between the two villages. On the fifth day it rained so hard that we \
stayed in a shepherd's hut and played cards until the evening. When we reached the top at last, \
the clouds had gone and we could see the sea again.""",
]
# The answer has the code again, and about as much that is new.
ADDITIONS = [
    """Add a docstring to this function:

def invoice(items, tax_rate, discount=0):
    total = 0
    for item in items:
        if item.quantity > 0:
            total += item.price * item.quantity
    if discount:
        total -= total * discount / 100
    shipping = 0 if total > FREE_SHIPPING_LIMIT else STANDARD_SHIPPING
    return round(total * (1 + tax_rate) + shipping, 2)""",
    """Add type hints to this Python code:

def read_scores(path, minimum=0):
    scores = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, value = line.strip().split(",")
            if int(value) >= minimum:
                scores[name] = max(scores.get(name, 0), int(value))
    return sorted(scores.items(), key=lambda pair: pair[1], reverse=True)""",
]
# The answer has nothing to quote.
QUESTIONS = [
    "Why is the sky blue?",
    "Write a story about a dog.",
]
