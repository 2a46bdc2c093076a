"""What `strop tokenize` makes."""

from dataclasses import KW_ONLY, dataclass

from strop.job.errors import UserError
from strop.job.job import Data
from strop.job.settings import Settings, option


@dataclass(frozen=True)
class Tokenizing(Settings):
    text: Data = option(help="files, folders or Hub data sets of raw text")
    out: str = option(help="a new or empty folder for the token files")
    _: KW_ONLY

    vocab: int | None = option(
        None, help="train a byte-level BPE tokenizer of this many tokens (default: 16384)", at_least=257, at_most=2**20
    )
    tokenizer: str | None = option(None, help="use this model's tokenizer instead: a Hub name or a folder")
    holdout: float | None = option(
        None, help="share of the tokens, at the end, for validation (default: 5%, up to 4 million)", at_least=0, below=1
    )
    columns: tuple[str, ...] = option((), help="which column holds the text, as text=COLUMN")
    max_rows: int | None = option(None, help="read only this many rows of the data", at_least=1)
    skip_bad_rows: bool = option(False, help="skip and count rows that cannot be read, instead of stopping")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.text == ():
            raise UserError("TEXT is missing. Give a file, a folder or a Hub data set.")
        if self.vocab and self.tokenizer:
            raise UserError("--vocab trains a tokenizer, and --tokenizer names one. Give one of them.")
