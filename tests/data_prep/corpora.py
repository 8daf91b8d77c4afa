"""Small corpora and tokenizers, made on the spot."""

import json

from sentencepiece import SentencePieceTrainer
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from data_prep.dataset import Dataset
from data_prep.inspection import decoded_documents

TEXTS = [
    "The first document.",
    "  spaces, a tab\t, CRLF\r\nand blank lines\n\n\n",
    "line\u2028and paragraph\u2029separators, NEL\x85, form feed\x0c",
    "naïve cafe\u0301, 日本語, 🙂",
    "\ufeffa mark and a NUL\0 inside a record",
    " ",
]
LIKE_LLAMA = {  # for `save_sentencepiece`
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def json_lines(texts, key="text", end="\n"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + end for text in texts)


def write_corpus(folder, texts):
    path = folder / "corpus.jsonl"
    path.write_bytes(json_lines(texts).encode())
    return path


def write_records(folder, records):
    path = folder / "corpus.jsonl"
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def texts_of(path):
    return [document["text"] for document in decoded_documents(Dataset(path))]


def stream(dataset, split="train"):
    return dataset.read(split, 0, dataset.tokens(split))[0].tolist()


def small_bpe(template=None, add_prefix_space=False):
    """A byte-level BPE in which <s> is 0 and </s> is 1."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    if template:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=template, special_tokens=[("<s>", 0), ("</s>", 1)]
        )
    return tokenizer


def word_level(vocabulary):
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


def save_tokenizer(tokenizer, folder, **config):
    """With no config, a bare tokenizer.json. Returns the value for `tokenizer=`."""
    folder = folder / "source-tokenizer"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    if config:
        config = {"tokenizer_class": "PreTrainedTokenizerFast", **config}
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return str(folder)


def digit_triples():
    """Like Llama 3's, it reads "1987" as 198 and 7. GPT-2's pre-tokenizer would give 19 and 87."""
    merges = [("8", "7"), ("1", "9"), ("19", "8")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, merges))
    triples = pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([triples, spelling])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


def save_sentencepiece(folder, **options):
    path = folder / "tokenizer.model"
    with path.open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter([*TEXTS[:4], "the second line: x < 0, 41 > 0"] * 3),
            model_writer=file, vocab_size=360, hard_vocab_limit=False, minloglevel=2, **options,
        )  # fmt: skip
    return path
