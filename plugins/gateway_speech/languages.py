"""The languages that Whisper knows, with the names that `verbose_json` gives them."""

_TABLE = """
af:afrikaans am:amharic ar:arabic as:assamese az:azerbaijani ba:bashkir be:belarusian bg:bulgarian
bn:bengali bo:tibetan br:breton bs:bosnian ca:catalan cs:czech cy:welsh da:danish de:german
el:greek en:english es:spanish et:estonian eu:basque fa:persian fi:finnish fo:faroese fr:french
gl:galician gu:gujarati ha:hausa haw:hawaiian he:hebrew hi:hindi hr:croatian ht:haitian_creole
hu:hungarian hy:armenian id:indonesian is:icelandic it:italian ja:japanese jw:javanese ka:georgian
kk:kazakh km:khmer kn:kannada ko:korean la:latin lb:luxembourgish ln:lingala lo:lao lt:lithuanian
lv:latvian mg:malagasy mi:maori mk:macedonian ml:malayalam mn:mongolian mr:marathi ms:malay
mt:maltese my:myanmar ne:nepali nl:dutch nn:nynorsk no:norwegian oc:occitan pa:punjabi pl:polish
ps:pashto pt:portuguese ro:romanian ru:russian sa:sanskrit sd:sindhi si:sinhala sk:slovak
sl:slovenian sn:shona so:somali sq:albanian sr:serbian su:sundanese sv:swedish sw:swahili ta:tamil
te:telugu tg:tajik th:thai tk:turkmen tl:tagalog tr:turkish tt:tatar uk:ukrainian ur:urdu uz:uzbek
vi:vietnamese yi:yiddish yo:yoruba yue:cantonese zh:chinese
"""
NAMES = dict(pair.replace("_", " ").split(":") for pair in _TABLE.split())
CODES = {name: code for code, name in NAMES.items()} | {"jv": "jw", "nb": "no", "iw": "he"}
WITHOUT_SPACES = {"zh", "ja", "th", "lo", "my", "yue", "km", "bo"}


def code_of(language: str) -> str:
    """Of a code, a tag such as en-GB, or a name."""
    given = language.strip().lower().replace("_", "-").partition("-")[0]
    code = CODES.get(given, given)
    if code not in NAMES:
        raise ValueError(
            "should be the ISO-639-1 code of a language that Whisper knows, such as 'en'"
        )
    return code
