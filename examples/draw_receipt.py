"""Draws receipt.png, a made-up receipt for the guide in docs/receipts.md."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

LINES = [
    ("HARBOUR BAKERY", ""),
    ("12 Mill Road, Leeds", ""),
    ("", ""),
    ("Date", "14/03/2024"),
    ("Rye loaf", "3.80"),
    ("Lemon tart", "4.25"),
    ("Coffee", "2.90"),
    ("", ""),
    ("Total", "10.95"),
]

if __name__ == "__main__":
    paper, font = Image.new("L", (240, 720), 250), ImageFont.load_default(22)
    draw = ImageDraw.Draw(paper)
    for row, (left, right) in enumerate(LINES):
        draw.text((16, 90 + 60 * row), left, fill=30, font=font)
        draw.text((224, 90 + 60 * row), right, fill=30, font=font, anchor="ra")
    paper.save(Path(__file__).with_name("receipt.png"), optimize=True)
