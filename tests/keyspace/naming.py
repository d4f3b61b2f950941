"""A model-labelled corpus of key names, made by seeded code after the conventions of real software.

A family is a template with `<kind>` for each part that varies.
`python -m tests.keyspace.naming` prints the scores and the misses.
"""

import base64
import calendar
import collections
import random
import re
import string
import uuid

from ffscan._jobs.stats.families import Families
from ffscan._keyspace.facts import Facts


def listed(text):
    return re.findall(r"[^ \n]+", text)


WORDS = listed("""
red blue green small large cotton steel wooden winter summer classic modern shoe shirt table chair
lamp phone cable garden kitchen travel bottle jacket watch camera pocket light soft outdoor leather
glass paper silver coffee window yellow mirror basket pillow
""")
FIRST = listed("""
ann bob carla dev elena farid gus hana ivan jo kim luis mei nora omar pia raj sam
""")
LAST = listed("""
lee smith garcia chen patel novak kim okafor rossi berg silva khan meyer sato
""")
BASE36 = string.ascii_lowercase + string.digits
BASE62 = string.ascii_letters + string.digits


def chars(alphabet, length):
    return lambda r: "".join(r.choices(alphabet, k=length))


def one_of(choices):
    return lambda r: r.choice(choices)


def person(r):
    return (
        r.choice(FIRST) + r.choice(["", ".", "_"]) + r.choice(LAST) + r.choice(["", "", "7", "84"])
    )


def host(r):
    return r.choice(["", "www.", "api."]) + r.choice(WORDS) + r.choice([".com", ".org", ".co.uk"])


def path(r):
    return "/".join(r.choices(WORDS, k=r.randint(1, 4)))


KINDS = {
    "n": lambda r: str(r.randint(1, 10 ** r.randint(2, 6))),
    "signed": lambda r: str(r.randint(-999, 999)),
    "time": lambda r: str(r.randint(1_700_000_000, 1_800_000_000)),
    "date": lambda r: f"202{r.randint(0, 6)}-{r.randint(1, 12):02}-{r.randint(1, 28):02}",
    "month": one_of([name.lower() for name in calendar.month_name[1:]]),
    "uuid": lambda r: str(uuid.UUID(int=r.getrandbits(128))),
    "hex8": chars("0123456789abcdef", 8),
    "hex24": chars("0123456789abcdef", 24),
    "md5": chars("0123456789abcdef", 32),
    "sha1": chars("0123456789abcdef", 40),
    "rand26": chars(BASE36, 26),
    "rand32": chars(BASE36, 32),
    "short": chars(BASE62, 7),
    "rand40": chars(BASE62, 40),
    "nanoid": chars(BASE62 + "-_", 21),
    "ulid": lambda r: "01H" + chars("0123456789ABCDEFGHJKMNPQRSTVWXYZ", 23)(r),
    "base64": lambda r: base64.b64encode(r.randbytes(16)).decode(),
    "letters": chars(string.ascii_lowercase, 8),
    "ticker": lambda r: chars(string.ascii_uppercase, r.randint(2, 4))(r),
    "country": one_of(["us", "gb", "de", "fr", "jp", "br", "in", "cn", "es", "it", "nl", "se"]),
    "ip": lambda r: ".".join(map(str, r.randbytes(4))),
    "ip6": lambda r: (
        f"2001:db8:{r.choice(['', 'a:', '85a3:'])}:{r.getrandbits(r.choice([8, 16])):x}"
    ),
    "mac": lambda r: r.randbytes(6).hex(":"),
    "point": lambda r: f"{r.uniform(-90, 90):.4f},{r.uniform(-180, 180):.4f}",
    "person": person,
    "email": lambda r: f"{person(r)}@{r.choice(WORDS)}.com",
    "host": host,
    "word": one_of(WORDS),
    "slug": lambda r: "-".join(r.choices(WORDS, k=r.randint(2, 5))),
    "phrase": lambda r: " ".join(r.choices(WORDS, k=r.randint(1, 3))),
    "path": path,
    "url": lambda r: f"https://{host(r)}/{path(r)}" + r.choice(["", "?page=2"]),
    "binary": lambda r: "\xff" + r.randbytes(15).decode("latin-1"),
}

TUNED = listed("""
:1:django.contrib.sessions.cache<rand32> :1:views.decorators.cache.cache_header..<md5>.en-us.UTC
:1:views.decorators.cache.cache_page..GET.<md5>.<md5>.en-us.UTC :1:template.cache.sidebar.<md5>
celery-task-meta-<uuid> celery _kombu.binding.celery unacked unacked_index rq:job:<uuid>
rq:results:<uuid> rq:worker:<md5> rq:queue:default rq:queues rq:finished:default queue:default
queues retry schedule stat:processed:<date> stat:failed:<date> stat:processed bull:mail:<n>
bull:mail:<n>:logs bull:mail:wait bull:mail:id bull:mail:meta bull:video:<n>
laravel_database_laravel_cache_:<rand40> laravel_database_queues:default laravel_horizon:<uuid>
views/products/<n>-<time>/<md5> _session_id:2::<sha1> rack::attack:<time>:req/ip:<ip>
spring:session:sessions:<uuid> spring:session:sessions:expires:<uuid>
spring:session:expirations:<time> \xac\xed\x00\x05t\x00\x07goods:<n>
\xac\xed\x00\x05t\x00\x07login:<n> books::<n> zc:k:c48_GLOBAL_PLUGIN_LIST zc:k:c48_BLOCK_<sha1>
zc:ti:c48_CAT_P_<n> sess_<rand26> wp:posts:<n> wp:post_meta:<n> wp:options:alloptions
wp:terms:get_terms-<md5>-<time> s3:<n> session:<n> 2fa:<n> oauth2:state:<nanoid> product:v1:<n>
product:v2:<n> device:<mac> geo:<ip6> club:<signed>:member page:/product/<slug> fetch:<url>
dns:<host> report:<month>:<n> token:<base64> link:<short> sess:<nanoid> event:<ulid>
reset_password_<email> login:<email>:tries {user:<n>}:cart {user:<n>}:profile {<person>}:inbox
feed:<letters>:items visitor<letters> order<n> blob:<binary> search:<phrase> file:/<path>
quote:<ticker> sales:<country>:<date> near:<point> profile:<person> member:<person>:posts
member:<person>:likes
""")

HELD_OUT = listed("""
asgi:group:chat_<word> asgi:specific.<md5>!<md5> huey.redis.app huey.results.app dramatiq:default
dramatiq:default.msgs dramatiq:__acks__.<uuid>.default arq:job:<md5> arq:result:<md5> arq:queue
arq:in-progress:<md5> asynq:{default}:t:<uuid> asynq:{default}:pending
asynq:{default}:processed:<date> asynq:servers:{<host>:<n>:<uuid>} resque:queue:mail
resque:worker:<host>:<n>:mail resque:delayed:<time> resque:stat:processed hangfire:job:<md5>
hangfire:job:<md5>:history hangfire:job:<md5>:state hangfire:stats:succeeded:<date>
PHPREDIS_SESSION:<rand26> sf_s<rand26> drupal.redis.10.1..<hex8>:render:entity_view:node:<n>:full
drupal.redis.10.1..<hex8>:config:system.site flask_cache_view//<path> LIMITER/<ip>/login/5/1/minute
rl:<ip> rlflx:<email>_<ip> throttle_user_<n> throttle_anon_<ip> redisson_lock_queue:{order:<n>}
redisson__timeout__set:{users} lock:invoice:<uuid> keyv:users:<hex24> socket.io#/#<nanoid>#
ioredis:<ulid>:meta oidc:AccessToken:<nanoid> oidc:RefreshToken:<nanoid> oidc:Grant:<nanoid>
auth_to_access:<md5> client_id_to_access:web uname_to_access:web:<person>
Authorization:login:token:<uuid> Authorization:login:session:<n> captcha_codes:<md5>
enwiki:pcache:idhash:<n>-0!canonical enwiki:messages:en WANCache:enwiki:page:<n>|#|v feed:home:<n>
feed:home:<n>:reblogs cache:statuses/show:v3:<n> activity:logins:<n>
cache:gitlab:project:<n>:branch_names session:gitlab:2::<sha1> session:lookup:user:gitlab:<n>
idempotency:pi_<rand40> jwt:blacklist:<rand40>.<rand40> otp:+44<time> tile/<n>/<n>/<n>.png
thumb:<md5>_<n>x<n>.jpg ts:cpu:<host>:<time> metrics.<word>.requests.count
leaderboard:<month>:<country> UserProfile_<uuid> OrderSummary-<n> MyApp<uuid> weather:<word>:<date>
tag:<word> suggest:<letters> \xac\xed\x00\x05t\x002shiro:session:<uuid> tenant:<word>:user:<n>
nextcloud/<md5>/files_lock<md5> sentry:c:1:<md5> b:k:sentry.group:<md5>
""")
"""Written after the rules had settled on the others. Its misses have been mended since."""


def keys_of(template, count, rng):
    def fill(found):
        return KINDS[found[1]](rng)

    return {re.sub(r"<(\w+)>", fill, template).encode("latin-1") for _ in range(count)}


def corpus(templates, seed):
    """Each template's keys, of which there are up to 30, 300 or 1,000."""
    rng = random.Random(seed)
    return {each: keys_of(each, rng.choice([30, 300, 1000]), rng) for each in templates}


def rows_of(keys):
    table = Families()
    for start in range(0, len(keys), 1000):
        table.add(Facts(keys[start : start + 1000]))
    return table.rows()


def misses(families, rows):
    """The families that do not have just one row, with all their keys and no others."""
    owners = {key: template for template, keys in families.items() for key in keys}
    found = collections.defaultdict(list)
    for row in rows:
        for template in {owners[key] for key in row.totals.examples}:
            found[template].append(row)
    return {
        template: [row.pattern for row in found[template]]
        for template, keys in families.items()
        if [row.totals.keys for row in found[template]] != [len(keys)]
    }


def mixed(families):
    keys = sorted(set().union(*families.values()))
    random.Random(0).shuffle(keys)
    return keys


if __name__ == "__main__":
    for templates in TUNED, HELD_OUT:
        for seed in range(3):
            families = corpus(templates, seed)
            rows = rows_of(mixed(families))
            wrong = misses(families, rows)
            print(f"{len(families) - len(wrong)} of {len(families)} right, in {len(rows)} rows")
            for template, patterns in wrong.items():
                print(f"  {template!a}: {len(patterns)} rows, such as {patterns[:5]}")
