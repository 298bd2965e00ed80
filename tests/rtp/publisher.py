"""FFmpeg's WHIP muxer, from inside PyAV: `python publisher.py URL PEM RUNS`.

Each run publishes 0.4 s of Opus and H.264 in real time, and prints how many packets of sound and
how many pictures it was given to send.
"""

import random
import sys
import time
from fractions import Fraction

import av

url, pem, runs = sys.argv[1:]
for _ in range(int(runs)):
    options = {"strict": "experimental", "cert_file": pem, "key_file": pem}
    with av.open(url, "w", format="whip", options=options) as output:
        audio = output.add_stream("libopus", rate=48000, layout="stereo")
        x264 = {"profile": "baseline", "tune": "zerolatency"}
        video = output.add_stream("libx264", rate=25, options=x264, width=160, height=120)
        output.start_encoding()
        sent = {audio: 0, video: 0}
        for n in range(20):
            frames = {audio: av.AudioFrame("s16", "stereo", 960)}
            frames[audio].sample_rate, frames[audio].pts = 48000, n * 960
            if n % 2 == 0:
                frames[video] = av.VideoFrame(160, 120, "yuv420p")
                frames[video].pts, frames[video].time_base = n // 2, Fraction(1, 25)
            for stream, frame in frames.items():
                for plane in frame.planes:
                    plane.update(random.Random(n).randbytes(plane.buffer_size))
                output.mux(packets := stream.encode(frame))
                sent[stream] += len(packets)
            time.sleep(0.02)
    print(*sent.values(), flush=True)
