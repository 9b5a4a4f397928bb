"""Random text that belongs to nobody."""

import random

# Common words, which most tokenizers keep whole, so that all canaries cost about the same.
_WORDS = """
air all and any arm art ask back bad bag ball bank bed big bird black blue boat body book box boy
bread bring call car care case cat child city class clean clear close cold come cook corn cost cup
cut dark day deep dog door down draw dream drink dry early earth east eat egg end eye face fall far
farm fast field find fire fish five floor fly food foot four free friend full game garden girl give
glass gold good grass great green ground group grow hair half hand hard head hear heart heavy help
high hill hold home hope horse hot hour house ice idea iron job keep key kind king lake land large
late law leaf learn left leg letter life light line list live long look love low make man map meat
milk mind money moon morning move music name near new night north note number ocean oil old open
page paper park part path pay people place plan plant play point poor power rain read red rest rich
ring river road rock room root round run salt sand say school sea seat see seed shape ship shop
short side sign silver simple six size skin sky sleep slow small snow soft song sound south space
speak spring stand star start step stone story street strong sugar summer sun table talk tall tea
team ten test thing three time today top town train tree true turn two voice wait walk wall warm
water wave week west wheel white wide wild wind window winter wood word work world write year young
""".split()  # noqa: SIM905


def words(count: int, rng: random.Random) -> str:
    """Make a text of `count` random words, each with a space before it."""
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=count))
