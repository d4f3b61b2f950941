"""A Django application whose queries the real django-cacheops caches.

python cacheops_shop.py URL

It does what each line of its standard input names, and answers with a line.
"""

import random
import select
import sys

import django
from django.conf import settings
from django.db import connection, models

CATEGORIES = range(4)
QUERIES = [(category, floor) for category in CATEGORIES for floor in range(200)]
POPULAR = [(category, floor) for category, floor in QUERIES if floor % 10 == 0]
SOMETIMES = [(category, floor) for category, floor in QUERIES if floor % 2 == 0]

settings.configure(
    INSTALLED_APPS=["cacheops"],
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    CACHEOPS_REDIS=sys.argv[1],
    CACHEOPS={"shop.*": {"timeout": 3600}},
)
django.setup()


class Product(models.Model):
    category = models.IntegerField()
    price = models.IntegerField()

    class Meta:
        app_label = "shop"


def prices(category, floor, timeout=3600):
    found = Product.objects.filter(category=category, price__gte=floor)
    return list(found.values_list("price", flat=True).cache(timeout=timeout))


def leak():
    """Popular results keep the sets alive, while the others expire after a second."""
    with connection.schema_editor() as editor:
        editor.create_model(Product)
    for category in CATEGORIES:
        Product.objects.create(category=category, price=1000)
    for query in POPULAR:
        prices(*query)
    for query in QUERIES:
        prices(*query, timeout=1)
    return len(QUERIES) - len(POPULAR)


def serve():
    """Cache some of the expired results again, one by one, until the next line comes."""
    chance, served = random.Random(1), 0
    while not select.select([sys.stdin], [], [], 0.005)[0]:
        assert prices(*chance.choice(SOMETIMES)) == [1000]
        served += 1
    return served


def change_prices_unseen():
    Product.objects.update(price=2000)  # Cacheops does not invalidate on a bulk update.


def save_products():
    for product in Product.objects.all():
        product.save()


def count_stale():
    return sum(prices(*query) != [2000] for query in SOMETIMES)


while line := sys.stdin.buffer.raw.readline():
    print(globals()[line.decode().strip()](), flush=True)
