"""What a tagger does not know about English words, such as which nouns name nothing that a photo could bear out."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLOURS = _words("beige black blue brown gold gray green grey orange pink purple red silver tan white yellow")
# Where in the picture something is.
PLACES = _words("""
    back backdrop background backside base bottom center centre corner distance edge end exterior forefront
    foreground front horizon inside interior left middle midground midst outside rear right side surrounding
    surroundings top vicinity
""")
THE_PICTURE = _words("""
    analysis angle answer close-up closeup context depth description detail focus frame glimpse image lighting
    observer overview perspective photo photograph photographer picture point question scene scenery shot sight
    snapshot subject summary view viewer viewpoint word
""")
_TOO_GENERAL = _words("""
    accessory area article aspect being body complex component content element entity example facility factor feature
    figure form individual item kind location material matter object one other place product protein region remnant
    resource something space spot structure stuff substance surface thing type unit zone
""")
AMOUNTS = _words("""
    amount array assortment batch bit bunch bundle cluster couple dozen expanse flock group half herd layer level
    line lot majority mix mixture number pair part patch piece pile plenty portion range remainder rest row sequence
    series set slice splash spread stack total trio variety
""")
_QUALITIES = _words("""
    accent aesthetic age air ambiance angle appeal atmosphere attire attitude aura beauty behavior behaviour blur
    build calm character charm clothing color colour comfort contrast curve damage decor demeanor design emphasis
    energy fashion feel feeling finish flavor flavour focus font gaze glow gradient habitat harmony health height
    hint hue landscape layout length light look manner model mood nature order outfit palette pattern pose posture
    power scale scheme sense setting setup shade shadow shape sheen size speed state status strength style symmetry
    tear terrain texture theme tint tone touch usage use value vibe warmth wear weather weight width
""")
_EVENTS_AND_IDEAS = _words("""
    access act advantage adventure afternoon approach autumn break care challenge chance change choice climate control
    culture date day daylight daytime ease effect effort era evening event fact freedom fun future game goal history
    hour idea impact interest journey leisure life match meaning method mid-action mid-air midday minute morning need
    neglect night nighttime past period practice price problem process progress purpose reason research result ride risk
    role routine safety season second service skill source sport story success summer support task taste technique
    tennis time topic traffic travel trick trip way week winter work world year
    anniversary architecture attempt benefit birthday boundary brand breed call century ceremony cold courtesy credit
    decade dusk format heat holiday honeymoon hurry infrastructure intimacy joy jump language love memory month name
    noon outline peace phrase pleasure pride privacy shine sort sound speech symbol team today tonight vacation visit
    warfare wedding weekend yesterday
""")
# Who somebody is to another person, which no photo shows.
_RELATIONS = _words("""
    aunt boss boyfriend brother buddy colleague cousin coworker dad daughter family father friend girlfriend grandchild
    granddaughter grandfather grandma grandmother grandpa grandparent grandson husband mom mother mum neighbor neighbour
    nephew niece owner parent partner sibling sister son uncle wife
""")
_ABSTRACT = (COLOURS - {"orange"}).union(
    PLACES, THE_PICTURE, _TOO_GENERAL, AMOUNTS, _QUALITIES, _EVENTS_AND_IDEAS, _RELATIONS
)

_ABSTRACT_ENDINGS = ("tion", "sion", "ness", "ity", "ment", "ance", "ence", "ency", "ancy", "ism", "ology")
_CONCRETE_DESPITE_THE_ENDING = _words("""
    advertisement ambulance apartment appliance audience basement cement city compartment condiment decoration
    document embankment entrance equipment fence garment harness illustration instrument intersection lotion mansion
    monument ornament parchment partition pavement playstation prism station television vanity vegetation
    workstation
""")
CONCRETE_PAIRS = frozenset({
    "fruit stand", "parking lot", "picture frame", "remote control", "stop light", "street light",
    "tank top", "television set", "traffic light",
})  # fmt: skip

BODY_PARTS = _words("""
    arm beak cheek chest chin ear elbow eye face feather finger foot fur hair hand head hip knee lap leg lip mane mouth
    neck nose paw shoulder skin tail tongue tooth torso waist whisker wing wrist
""")
PARTS = _words("branch brim collar crown deck handle hem hull leaf petal rim ripple sleeve stem trunk")
NUMBERS = _words("""
    eight eighteen eighty eleven fifteen fifty five forty four fourteen hundred nine nineteen ninety one seven seventeen
    seventy six sixteen sixty ten thirteen thirty thousand three twelve twenty two zero
""")

ADJECTIVE_ENDINGS = tuple(_words("al an ant ar ble ed en ent er esque est ful ic ing ish ive less like ous y"))
ADJECTIVE_OR_OBJECT = _words("orange remote")
# Words that make another kind of thing of the noun that follows: a hot dog is no dog.
PART_OF_A_NAME = _words("""
    baking cellular cutting dining french frying hot living mobile parking polar potted remote rocking serving
    shopping smart solar steering stuffed swimming teddy vending washing
""")
THINGS_IN_ING = _words("""
    awning bedding building carving ceiling clothing coating covering crossing drawing dressing earring fencing filling
    flooring frosting housing icing landing lettering lighting lining marking molding opening packaging padding painting
    paneling piercing pudding railing roofing seating seasoning setting shelving siding stuffing tiling topping wiring
    writing
""")
# An English sentence that has none of these is very short.
GRAMMAR = _words("an and are at is it its of that the there this to with")
# Function words of other languages that turn up in English text.
BORROWED = _words(
    "al da das de del dem den der des di die du el en es est et il la las le les los na sur un und une van von y"
)
NO_NAMES = _words("frisbee giraffe")  # the tagger takes these for names when they open a sentence
ENDING_IN_IE = _words("beanie brownie collie cookie hoodie necktie onesie selfie smoothie veggie")
# After these, the noun before them is itself claimed: a kitchen scene shows a kitchen, but a football game no football.
SETTINGS = _words("area backdrop background corner exterior interior item scene setting surface top")
DENYING_WORDS = _words("absence devoid lack lacked lacking lacks neither nor without")
NEGATIONS = _words("cannot n't never not")
# Verbs whose negation denies their object: in the whole image, or on their subject alone.
SHOWING = _words("""
    appear contain contains depict depicted depicts display displays feature features find include includes see show
    showing shows spot
""")
HAVING = {
    word: forms[0]
    for forms in map(str.split, (
        "carrying carry carries", "holding hold holds", "wearing wear wears", "using use uses", "riding ride rides",
        "eating eat eats",
    ))
    for word in forms
}  # fmt: skip
IN_VIEW = _words("depicted found included pictured present seen shown visible")
# Verbs that the tagger takes for the last word of a name, as in "a mug and a fork stand on a tray".
VERB_OR_NOUN = _words("""
    cross drink drive face float fly graze hang hold jump lay lean lie line look park pass play pose race rest ride run
    sail share sit skate sleep smile stand stare stop surf swim swing talk travel wait walk watch wave work
""")
# Words that frame a description, or only hedge it. They state nothing about the image.
FRAMING = THE_PICTURE | IN_VIEW | SHOWING | _words("""
    additionally also apparently appeared appearing appears captured captures capturing clearly consist consists
    containing currently depicting detailed displayed displaying featuring following furthermore here however just
    likely located look looks main maybe moreover only overall perhaps portrays positioned possibly primarily probably
    provided quite rather reads said says seem seems showcases showcasing situated so then there therefore too very
    well yes
""")  # fmt: skip
# Prepositions that place nothing.
LINKING = _words("about as by despite due except for from including like of per such than to")
# Where the tagger's lemma would not do after "a".
SINGULARS = {"people": "person", "mice": "mouse", "leaves": "leaf", "skis": "ski"} | {
    word: word
    for word in _words("clothes glasses goggles headphones jeans pants scissors series shorts sunglasses trousers")
}


def is_abstract(noun: str) -> bool:
    """For a noun in the singular and in lower case."""
    return noun in _ABSTRACT or (noun.endswith(_ABSTRACT_ENDINGS) and noun not in _CONCRETE_DESPITE_THE_ENDING)
