"""What counts as a secret in a command or in output, and what is left alone."""

import shlex
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elbowroom._base.secrets import Digest, Secrets
from elbowroom._injected.helper import without_secrets

ENVIRON = {
    "HF_TOKEN": "made-up-token",
    "INNOCENT": "zq81-looks-like-one-0042",
    "MAX_TOKENS": "100000",
    "NO_PROXY": "localhost",
    "HOSTNAME": "ip-172-31-22-101.internal",
    "PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128",
    "BASH_FUNC_ml%%": "() { eval $(lmod 2>&1)\n python train.py\n}",
}
seeded = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def shown(command, environ=ENVIRON):
    return Secrets.of(environ, command).hide(command)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("t.py made-up-token --id=zq81-looks-like-one-0042", "t.py $HF_TOKEN --id=$INNOCENT"),
        ("WANDB_API_KEY=madeup SEED=1 t.py", "WANDB_API_KEY=*** SEED=1 t.py"),
        ("export DB_PASS='two words'; t.py", "export DB_PASS=***; t.py"),
        ('A_KEY="two \\" words" t.py', "A_KEY=*** t.py"),
        ("env 'A_KEY=two & words' t.py", "env 'A_KEY=***' t.py"),
        ("bash -c 'A_KEY=madeup t.py' 'x'", "bash -c 'A_KEY=*** t.py' 'x'"),
        ("bash -c 't.py; A_KEY=madeup' 'x'", "bash -c 't.py; A_KEY=***' 'x'"),
        (shlex.join(["sh", "-c", "A_KEY='two words' t.py"]), "sh -c 'A_KEY=*** t.py'"),
        ("srun --export=ALL,A_TOKEN=madeup t.py", "srun --export=ALL,A_TOKEN=*** t.py"),
        ("A_KEY=${B:-madeup} t.py", "A_KEY=*** t.py"),
        ("A_KEY='$madeup' t.py", "A_KEY=*** t.py"),
        ("env 'A_KEY=$madeup' t.py", "env 'A_KEY=***' t.py"),
        ("my_key=madeup t.py; export db_url=madeup", "my_key=*** t.py; export db_url=***"),
        ("X=9f8e7d6c5b4a39281706 t.py", "X=*** t.py"),
        ("A_KEY=madeup t.py madeup", "A_KEY=*** t.py $A_KEY"),
        ("DB_PASSWORD=abc t.py abc", "DB_PASSWORD=*** t.py abc"),
        ("t.py --api-key madeup --token=abc --lr 1", "t.py --api-key *** --token=*** --lr 1"),
        ("t.py --hf_token 'a b' '--password=a&b'", "t.py --hf_token *** '--password=***'"),
        ("t.py --openai-key made1up2 +wandb.api_key=abc", "t.py --openai-key *** +wandb.api_key=***"),
        ("t.py --db postgresql://me:p@ss@db/x", "t.py --db postgresql://me:***@db/x"),
        ("git clone https://madeup0123456789ab@host/x", "git clone https://***@host/x"),
        ("wget 'https://host/x?a=1&token=abc&b=2'", "wget 'https://host/x?a=1&token=***&b=2'"),
        ("sshpass -p hunter2 ssh -p 22 box", "sshpass -p *** ssh -p 22 box"),
        ("sshpass -v -p'a b' scp x box:", "sshpass -v -p*** scp x box:"),
        ("mysql -u me -phunter2 db; mysqldump -p db", "mysql -u me -p*** db; mysqldump -p db"),
        ('curl -H "Authorization: Bearer abc" -u me:pw x', 'curl -H "Authorization: Bearer ***" -u me:*** x'),
        ("""t.py '{"api_key": "abc", "n": 1}'""", """t.py '{"api_key": ***, "n": 1}'"""),
        ("wandb login 0123456789abcdef && t.py", "wandb login *** && t.py"),
        ("t.py hf_" + "Made1Up" * 4 + " sk-" + "Made1Up" * 4, "t.py *** ***"),
        ("'export A_KEY=\"cut short...", "'export A_KEY=***"),
    ],
)
def test_a_secret_is_hidden_and_the_rest_stays(command, expected):
    assert shown(command) == expected
    for again in (expected, shlex.join(["bash", "-c", expected])):  # as a diagnosis offers it
        assert shown(again) == again


@pytest.mark.parametrize(
    "text",
    [
        "python train.py --max_tokens 512 --max-new-tokens=100000 --tokenizer bert-base-uncased",
        "TOKENIZERS_PARALLELISM=false MAX_TOKENS=100000 TOKENIZER=bert-base-uncased NUM_PASSES=100000 t.py",
        "MODEL=meta-llama/Llama-2-7b-hf RUN=resnet50_lr0.001_20240101120000 OUT=/data/9f8e7d6c5b4a3928 t.py",
        "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:128 CUDA_VISIBLE_DEVICES=GPU-9f8e7d6c5b4a3928 t.py",
        "t.py --pad_token '<pad>' --eos-token endoftext --sort-key accuracy --key server1.pem --pass 2",
        "t.py --use_auth_token data.json --token --verbose --token True --password-file /run/pw",
        "t.py --dist-url tcp://localhost:23456 --revision 0123456789abcdef0123456789abcdef01234567",
        'HF_TOKEN=$HF_TOKEN A_KEY="${B}" C_KEY=$(cat key) t.py --token "$T" https://me:$PW@host',
        "git clone ssh://git@host:22/x && docker run -u 1000:1000 x hf_hub_download_with_retries",
        "KeyError: 'weight'; Invalid token: expired; bad key name on ip-172-31-22-101.internal",
        "t.py text_key=content data_url=https://host/x --monkey banana task-specific-learning-rate-0001",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert shown(text) == text


def test_each_line_of_a_value_is_hidden_and_lines_keep_their_numbers():
    secrets = Secrets.of({"SIGNING_KEY": "first line\nsecond line"})
    assert secrets.hide("[0] first line\r\n[0] second line") == "[0] $SIGNING_KEY\r\n[0] $SIGNING_KEY"


def test_the_password_in_a_variables_url_is_hidden_by_itself_too():
    assert Secrets.of({"DB_URL": "pg://me:madeup@db"}).hide("db refused madeup") == "db refused $DB_URL"


def test_values_that_overlap_leave_nothing():
    assert Secrets.of({"A_KEY": "abcdefgh", "B_KEY": "efghijkl"}).hide("<abcdefghijkl>") == "<$A_KEY>"


values = st.text(string.ascii_lowercase + string.punctuation + " é", max_size=12).map("Z{}QQQQZ".format)


@seeded
@given(values, st.sampled_from(["A_KEY={}", "--api-key={}", "--password\0{}"]))
def test_a_value_in_an_argument_is_hidden_there_and_in_output(value, form):
    command = shlex.join(["env", *form.format(value).split("\0"), "t.py"])
    assert "QQ" not in shown(command) and shown(command).endswith(" t.py")
    assert "Z" not in Secrets.of({}, command).hide(f"bad: {value}.")


@seeded
@given(st.sampled_from(["A_KEY", "MY_URL", "PLAIN", "CUDA_X"]), values | values.map("{}-0123456789".format))
def test_a_variable_is_hidden_as_in_the_flight_record_also_by_its_digest(name, value):
    text, secrets = f"ZZ bad: {value}.", Secrets.of({name: value})
    digests = tuple(Digest.of(*each) for each in secrets.values.items())
    assert secrets.hide(text) == Secrets({}, digests).hide(text) == without_secrets(text, {name: value})
    assert "QQ" not in repr(digests)
