"""Model-written first turns. `TUNING` is for tuning, and the docs report the others."""

TUNING = [
    "Why is the sky blue in the day and red at sunset?",
    "Write a Python function that merges two sorted lists, with a docstring.",
    "A shop sells pens at 3 for $2. What do 27 pens cost? Show the steps.",
    "List ten things to pack for a week of hiking, with a reason for each.",
    "Write a short letter to a friend about a rainy holiday.",
    "Describe how bees make honey.",
]
REPORTED = [
    "Explain how a refrigerator keeps food cold.",
    "Write a Python class for a queue with a fixed size.",
    "A train covers 180 km in 2 hours and 15 minutes. What is its average speed? Show the steps.",
    "List eight ways to save water at home, and explain each briefly.",
    "Tell a short story about a lighthouse keeper who finds a letter.",
    "Write a JavaScript function that counts the words in a text, and explain it.",
    "A price rises by 20% and then falls by 25%. It began at 80. Work out the final price.",
    "Give me a plan, day by day, for learning to cook in one week.",
]
FILE = '''import csv


def read_orders(path):
    """Read the orders from a CSV file."""
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def total_by_customer(orders):
    """Add up what each customer has spent."""
    totals = {}
    for order in orders:
        name = order["customer"]
        amount = float(order["price"]) * int(order["quantity"])
        totals[name] = totals.get(name, 0) + amount
    return totals


def best_customers(totals, count=3):
    """Return the customers who have spent the most."""
    ranked = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    return ranked[:count]


def print_report(path):
    """Print a short report on the orders in a file."""
    orders = read_orders(path)
    totals = total_by_customer(orders)
    print(f"There are {len(orders)} orders from {len(totals)} customers.")
    for name, amount in best_customers(totals):
        print(f"{name}: {amount:.2f}")


if __name__ == "__main__":
    print_report("orders.csv")
'''
REWRITES = [
    f"```python\n{FILE}```\n\nRename `{old}` to `{new}`. Reply with only the whole file."
    for old, new in (("totals", "sums"), ("read_orders", "load_orders"))
]
