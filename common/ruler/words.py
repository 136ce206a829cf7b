"""The words that keys and lists are made of."""

import math

import numpy as np

ADJECTIVES = """
amber ancient anxious autumn bitter blunt brave breezy brisk brittle bronze bumpy calm candid careful cheerful chilly
clever cloudy coarse cosy crimson crisp crooked curious damp daring distant dizzy drowsy dusty eager earnest elegant
faint faithful fierce flimsy fluffy foggy fragile frosty gentle giant glossy golden graceful greedy grumpy hasty hazy
hearty hollow honest humble hungry idle ivory jagged jolly keen lanky lively lofty lonely loyal lucky meek mellow
merry mighty misty modest muddy narrow nimble noble noisy orange patient plump polite proud purple quaint quiet ragged
rapid restless rough rustic rusty salty scarlet shaggy shallow shiny silent silver sleepy slender smooth sober solemn
spicy steep stormy sturdy sunny swift tender thirsty tidy timid tiny velvet weary windy wise witty wooden woolly
yellow zesty
""".split()  # noqa: SIM905

NOUNS = """
acorn anchor anvil apron arrow attic badger balcony balloon bamboo banjo barrel basket beacon beetle bicycle biscuit
blanket blossom bonnet bottle boulder bracelet bridge broom bucket buffalo button cabbage cabin cactus camel candle
canoe canyon carpet carrot castle cellar chapel cherry chimney chisel circus clover cobweb compass copper cottage
cradle crayon cricket curtain cushion daisy dolphin donkey dragon drawer eagle easel elbow engine falcon feather ferry
fiddle finger flute forest fountain furnace garden garlic ginger glacier goblet goose granite guitar hammer harbour
harvest hazel hedge helmet heron honey island jacket jungle kettle kitchen kitten ladder lagoon lantern leopard lemon
library lizard lobster magnet mango marble meadow melon mirror mitten monkey mountain muffin mushroom napkin nutmeg
oasis olive onion orchard ostrich otter oyster paddle palace panther parcel parrot peach pebble pelican pencil pepper
piano pigeon pillow planet pocket potato pudding pumpkin puzzle quarry quilt rabbit radish raven ribbon river rocket
saddle salmon sandal saucer scarf shovel spider sparrow spinach sponge squirrel stable statue stove swallow sweater
tailor teapot temple thimble thistle ticket tiger timber tomato tortoise tower tractor trumpet tulip tunnel turnip
umbrella valley village violin volcano wagon walnut walrus wardrobe whistle willow window wizard yacht zebra
""".split()  # noqa: SIM905


def distinct_words(random: np.random.Generator, count: int, fewest_parts: int = 1) -> list[str]:
    """Nouns, or compounds such as `red-fox`. Longer ones are used only once the shorter have run out."""
    words: list[str] = []
    adjectives = fewest_parts - 1
    while len(words) < count:
        sizes = (*[len(ADJECTIVES)] * adjectives, len(NOUNS))
        possible = math.prod(sizes)
        chosen = random.choice(possible, min(possible, count - len(words)), replace=False)
        for *others, noun in np.transpose(np.unravel_index(chosen, sizes)).tolist():
            words.append("-".join([*(ADJECTIVES[i] for i in others), NOUNS[noun]]))
        adjectives += 1
    return random.permutation(words).tolist()
